"""A loader's state brings back exactly the next step."""

import json
import shutil
from pathlib import Path

import pytest

from helpers import loader, make_number_tokenizer, on_ranks, pairs, sequences, steps, write_mds, write_rows
from padless import PadlessError


def states_and_steps(spec):
    """Two epochs as Composer runs them, with the state after each step and between the epochs."""
    states, seen = [], []
    for epoch in range(2):
        spec.dataloader.sampler.set_epoch(epoch)
        states.append((len(seen), epoch, spec.dataloader.dataset.state_dict(0, True)))
        samples = 0
        for batch in spec.dataloader:
            seen.append(sorted(sequences(batch)))
            samples += len(seen[-1])
            states.append((len(seen), epoch, spec.dataloader.dataset.state_dict(samples, True)))
        states.append((len(seen), epoch + 1, spec.dataloader.dataset.state_dict(0, True)))
    return states, seen


def rest_of_run(specs, epoch, state):
    found = []
    for spec in specs:
        spec.dataloader.dataset.load_state_dict(json.loads(json.dumps(state)))
    for each in range(epoch, 2):
        for spec in specs:
            spec.dataloader.sampler.set_epoch(each)
        found += steps(specs)
    return found


def dataset_for(way):
    rows = pairs(45 if way.get("packing") else 18)
    if way.pop("is_mds", False):
        return {"local": write_mds("mds", rows, {"prompt": "str", "response": "str"}, size_limit=800), **way}
    return {"path": write_rows("a.jsonl", rows), **way}


WAYS = [
    {},
    {"packing": True},
    {"lazy": True},
    {"group_by_prefix": True},
    {"is_mds": True},
    {"is_mds": True, "packing": True},
]


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_every_step_of_two_epochs_resumes_on_any_number_of_ranks(numbers, way):
    dataset = dataset_for({**way, "shuffle": True})
    states, seen = states_and_steps(loader(numbers, dataset))
    assert seen[: len(seen) // 2] != seen[len(seen) // 2 :]
    for ranks in (1, 2, 4):
        specs = on_ranks(ranks, numbers, dataset)
        for done, epoch, state in states:
            assert rest_of_run(specs, epoch, state) == seen[done:]


@pytest.mark.parametrize("persistent", [True, False])
def test_workers_that_read_ahead_change_neither_the_state_nor_the_resume(numbers, persistent):
    dataset, keys = dataset_for({"shuffle": True}), {"num_workers": 2, "persistent_workers": persistent}
    states, seen = states_and_steps(loader(numbers, dataset, **keys))
    assert (states, seen) == states_and_steps(loader(numbers, dataset))
    for done, epoch, state in (states[2], states[5], states[6], states[9]):
        assert rest_of_run([loader(numbers, dataset, **keys)], epoch, state) == seen[done:]


def test_a_resume_seeks(numbers, monkeypatch):
    dataset = dataset_for({})
    states, _ = states_and_steps(loader(numbers, dataset))
    spec, read = loader(numbers, dataset), []
    assignment = spec.dataloader.dataset.assignment
    read_part = assignment.read
    monkeypatch.setattr(assignment, "read", lambda position, rank: read.append(position) or read_part(position, rank))
    rest_of_run([spec], *states[-4][1:])
    assert read == [(1, 3), (1, 4)]


@pytest.mark.parametrize("way", [{}, {"lazy": True}], ids=str)
def test_what_changed_is_named_and_a_moved_file_is_no_change(numbers, way):
    dataset = dataset_for({"shuffle": True, **way})
    state = loader(numbers, dataset).dataloader.dataset.state_dict(0, True)
    assert len(json.dumps(state)) < 1000
    Path("moved").mkdir()
    moved = loader(numbers, {**dataset, "path": shutil.copy("a.jsonl", "moved/b.jsonl"), "cache_dir": "other"})
    moved.dataloader.dataset.load_state_dict(state)
    others = {
        "data: was .*checksum.*, is .*checksum": loader(
            numbers, {**dataset, "path": write_rows("c.jsonl", pairs(18)[::-1])}
        ),
        "tokenizer: was of checksum": loader(make_number_tokenizer(600), dataset),
        "seed: was 17, is 3": loader(numbers, dataset, seed=3),
        "global_train_batch_size: was 4, is 8": loader(numbers, dataset, 8),
    }
    for change, spec in others.items():
        with pytest.raises(PadlessError, match=f"(?s)changed:\n  {change}.*on_change.*load_weights_only"):
            spec.dataloader.dataset.load_state_dict(state)


@pytest.mark.parametrize("state", [None, {"epoch": 0, "sample_in_epoch": 8, "shuffle_seed": 9176}])
def test_the_state_of_a_stock_loader_is_refused(numbers, state):
    with pytest.raises(PadlessError, match=r"stock loader.*load_weights_only"):
        loader(numbers, dataset_for({})).dataloader.dataset.load_state_dict(state)


def test_a_later_state_is_refused(numbers):
    steps_of_rank = loader(numbers, dataset_for({})).dataloader.dataset
    with pytest.raises(PadlessError, match="later padless"):
        steps_of_rank.load_state_dict({**steps_of_rank.state_dict(0, True), "order_version": 4})
