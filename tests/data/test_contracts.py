"""What every dataset and every order must do, and what the schedule then gives with any of them.

A new implementation gets one entry in `CASES`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import padless
from helpers import closing_streams, pairs, sequences, words, write_mds, write_rows
from list_dataset import ListDataset, rows_with_answers
from padless.batching import opening
from padless.batching.opening import open_schedule
from padless.batching.timeline import Position
from padless.config.loader import KINDS, parse_loader
from padless.data.dataset import Dataset
from padless.data.examples.tokenizer import Tokenizer
from padless.order.order import DEFAULT_ORDER, Order
from padless.order.shuffle import ShuffledOrder
from padless.reports import provenance
from padless.reports.dry_run import dry_run
from padless.reports.run import Run

ROWS = pairs(23)
ROWS[4]["response"] = ""  # This row gives no example.
DOCUMENTS = [{"text": words([10 + row] * (3 + 7 * row))} for row in range(14)]  # The longest give several.
PAIRS = [{"prompt": row["prompt"], "chosen": "5 6", "rejected": "7"} for row in pairs(11)]


def file(rows=ROWS, name="a.jsonl"):
    return {"path": write_rows(name, rows)}


def stream(rows=ROWS, name="mds"):
    return {"local": write_mds(name, rows, dict.fromkeys(rows[0], "str"), size_limit=400)}


def two_sources(first, second):
    return {"sources": {"a": {**file(ROWS[:12]), **first}, "b": {**file(ROWS[12:], "b.jsonl"), **second}}}


def two_streams(**second):
    return {"streams": {"a": stream(ROWS[:12]), "b": {**stream(ROWS[12:], "other"), **second}}}


CASES = {
    "prepared": lambda: ("finetuning", file()),
    "prepared documents, packed": lambda: ("text", {**file(DOCUMENTS), "packing": True}),
    "prepared pairs": lambda: ("preference", file(PAIRS)),
    "grouped by prefix": lambda: ("finetuning", {**file(), "group_by_prefix": True}),
    "repeated sources": lambda: ("finetuning", two_sources({"repeat": 2}, {})),
    "weighted, with a stage": lambda: (
        "finetuning",
        {**two_sources({"weight": 1}, {"weight": 2}), "stages": [{"at": "2ba", "weights": {"a": 3, "b": 1}}]},
    ),
    "lazy": lambda: ("finetuning", {**file(), "lazy": True}),
    "lazy documents": lambda: ("text", {**file(DOCUMENTS), "lazy": True}),
    "streamed": lambda: ("finetuning", two_streams()),
    "streamed documents, packed": lambda: ("text", {**stream(DOCUMENTS), "packing": True}),
    "streamed, with a stage": lambda: (
        "finetuning",
        {**two_streams(), "stages": [{"at": "2ba", "weights": {"a": 3, "b": 1}}]},
    ),
    "streamed in a fixed mix": lambda: ("finetuning", {**two_streams(), "sampling_method": "fixed"}),
    "packed in a fixed mix": lambda: ("text", {**stream(DOCUMENTS), "packing": True, "sampling_method": "fixed"}),
    "in a list": lambda: ("finetuning", {"examples": ListDataset(rows_with_answers(13, 3))}),
}

pytestmark = pytest.mark.quick


@pytest.fixture(params=CASES)
def case(request):
    kind, keys = CASES[request.param]()
    with closing_streams():
        yield kind, {"max_seq_len": 48, "shuffle": True, **keys}


@pytest.fixture
def open_run(case, numbers):
    def opened(**keys):
        config = parse_loader(KINDS[case[0]], {"dataset": {**case[1], **keys}})
        return Run(config, Tokenizer(numbers), open_schedule(config, numbers, 4), "2ep")

    return opened


def contents(examples):
    return [(example.tokens.tolist(), example.trained().tolist(), example.forks) for example in examples]


def test_every_implementation_has_a_case(numbers):
    def implementations(interface):
        return {found for child in interface.__subclasses__() for found in (child, *implementations(child))}

    met = set()
    for number, make in enumerate(CASES.values()):
        Path(str(number)).mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(str(number))
            kind, keys = make()
            schedule = open_schedule(parse_loader(KINDS[kind], {"dataset": {"max_seq_len": 48, **keys}}), numbers, 4)
        met |= {type(schedule.order), *map(type, schedule.dataset.sources)}
    ours = {found for found in implementations(Dataset) | implementations(Order) if "padless" in found.__module__}
    assert ours - met == set()


def test_a_dataset_gives_the_same_examples_in_any_order_and_company(open_run):
    for dataset in open_run().dataset.sources:
        alone = [contents(dataset.read(np.array([index])).examples) for index in range(len(dataset))]
        indices = np.array([len(dataset) - 1, 0, 4, 0, 2])
        reading = dataset.read(indices)
        assert contents(reading.examples) == [example for index in indices for example in alone[index]]
        assert reading.per_index.tolist() == [len(alone[index]) for index in indices]
        assert reading.records["length"].tolist() == [len(example.tokens) for example in reading.examples]
        assert reading.records["trained"].tolist() == [example.trained().sum() for example in reading.examples]
        assert dataset.read(indices[:0]).examples == []


def test_a_dataset_locates_the_rows_that_its_records_name(open_run):
    for dataset in open_run().dataset.sources:
        reading = dataset.read(np.arange(len(dataset)))
        index_of_example = np.repeat(np.arange(len(dataset)), reading.per_index)
        for row in set(reading.records["row"].tolist()):
            assert set(dataset.locate(0, row, row)) == set(index_of_example[reading.records["row"] == row])
        assert dataset.locate(0, 1, 1000) == range(len(dataset))
        assert not dataset.locate(0, 1000, 1000)


def test_lengths_where_a_dataset_has_them_are_those_that_reading_gives(open_run):
    for dataset in open_run().dataset.sources:
        lengths, indices = dataset.lengths(measure=True), np.arange(len(dataset))[::-1]
        assert (lengths is None) == isinstance(dataset, ListDataset)
        if lengths:
            (records, per_index), reading = lengths.at(indices), dataset.read(indices)
            fields = ["file", "row", "start", "length", "trained"]
            assert records[fields].tolist() == reading.records[fields].tolist()
            assert per_index.tolist() == reading.per_index.tolist()
            assert lengths.store.fed_tokens == records["length"].sum()


def test_an_order_is_a_function_of_epoch_and_place(open_run):
    order, fresh = open_run().schedule.order, open_run().schedule.order
    for epoch in (1, 0, 3):
        places = np.arange(order.size(epoch))
        whole = order.at(epoch, places)
        assert np.array_equal(np.unique(whole.places), places)
        assert (np.diff(whole.places) >= 0).all()
        for some in (places[::-3][::-1], places[1:2], places[:0]):
            picks = fresh.at(epoch, some)
            assert picks.indices.tolist() == whole.indices[np.isin(whole.places, some)].tolist()


def test_an_order_depends_on_its_seed_and_epoch_and_makes_the_passes_that_it_claims(open_run):
    run, reseeded = open_run(), open_run(shuffle_seed=99)

    def indices(order, epoch):
        return order.at(epoch, np.arange(order.size(epoch))).indices.tolist()

    order, bounds = run.schedule.order, run.dataset.bounds
    if order.name == DEFAULT_ORDER:  # Another need not shuffle, or say how many passes it makes.
        assert indices(order, 1) != indices(order, 0) != indices(reseeded.schedule.order, 0)
        assert (order.whole_passes() is None) == bool(run.config.stages)
    assert set(indices(order, 0)) <= set(range(len(run.dataset)))
    passes = order.whole_passes()
    if passes:
        assert np.bincount(indices(order, 1)).tolist() == np.repeat(passes, np.diff(bounds)).tolist()


def test_the_settings_are_json_and_the_same_for_the_same_run(open_run):
    settings = open_run().schedule.settings
    assert json.loads(json.dumps(settings)) == open_run().schedule.settings
    assert settings != open_run(shuffle_seed=99).schedule.settings


def fed_steps(case, tokenizer, world_size, state=None):
    """Each step's sequences over all ranks until the third epoch, with the state after it."""
    ranks = [
        padless.Steps(
            case[0], tokenizer, case[1], global_batch_size=4, microbatch_size=1, rank=rank, world_size=world_size
        )
        for rank in range(world_size)
    ]
    for steps in ranks if state else ():
        steps.load_state_dict(state)
    while ranks[0].epoch < 2:
        for by_rank in zip(*ranks, strict=True):
            microbatches = [microbatch for step in by_rank for microbatch in step]
            fed = sorted(tokens for microbatch in microbatches for tokens in sequences(microbatch))
            own_counts = [microbatch["padless"].own_counts for microbatch in microbatches]
            assert {microbatch["padless"].step for microbatch in microbatches} == {tuple(np.sum(own_counts, 0))}
            yield fed, ranks[0].state_dict()


def test_a_run_resumes_on_other_ranks_and_the_reports_agree_with_what_it_fed(case, open_run, numbers):
    whole = list(fed_steps(case, numbers, 1))
    assert list(fed_steps(case, numbers, 3, whole[0][1])) == whole[1:]
    run = open_run()
    shown = [provenance.show(run, step) for step in range(1, len(whole) + 1)]
    assert run.steps() == len(whole)
    for (fed, _), entries in zip(whole, shown, strict=True):
        assert sorted(entry["text"] for entry in entries) == sorted(run.tokenizer.decode(fed))
    name = run.dataset.inputs[0][0].name
    turns = {
        (entry["step"], entry["start"])
        for step in shown
        for entry in step
        if (entry["file"], entry["row"]) == (name, 9)
    }
    assert {(entry["step"], entry["start"]) for entry in provenance.find_row(run, name, 9)} == turns != set()
    assert dry_run(run, 0)["steps"] == len(whole)


def test_a_skipped_step_holds_nothing_and_moves_no_other(open_run):
    run, skipping = open_run(), open_run(skip_steps=[2])
    for step in range(run.timeline.steps_in(0)):
        expected = [] if step == 1 else run.schedule.windows.picks(Position(0, step)).indices.tolist()
        assert skipping.schedule.windows.picks(Position(0, step)).indices.tolist() == expected


@pytest.mark.parametrize("where", [(), ("history",), ("history", "blends", 0), ("history", "blends", 0, "shares", 0)])
def test_a_saved_field_that_is_not_known_is_refused(numbers, where):
    steps = padless.Steps("finetuning", numbers, {**file(), "max_seq_len": 48}, global_batch_size=4)
    part = fingerprint = json.loads(steps.state_dict()["fingerprint"])
    for key in where:
        part = part[key]
    part["renamed"] = 3
    with pytest.raises(padless.PadlessError, match=r"field `[\w.]*renamed`, which this padless does not know"):
        steps.load_state_dict({**steps.state_dict(), "fingerprint": json.dumps(fingerprint)})


@pytest.mark.parametrize("keys", [{}, {"lazy": True}], ids=str)
def test_another_order_neither_resumes_the_default_one_nor_ignores_its_keys(numbers, monkeypatch, keys):
    class AsItComes(ShuffledOrder):
        name = "as it comes"

    def steps_of(**others):
        return padless.Steps("finetuning", numbers, {**file(), "max_seq_len": 48, **others}, global_batch_size=4)

    default = steps_of(**keys)
    monkeypatch.setattr(opening, "_order_for", lambda dataset, *_: AsItComes(len(dataset), None))
    other = steps_of(**keys)
    other.load_state_dict(other.state_dict())
    for steps, state in ((other, default.state_dict()), (default, other.state_dict())):
        with pytest.raises(padless.PadlessError, match=r"order: was (default, is as|as it comes, is default)"):
            steps.load_state_dict(state)
    with pytest.raises(padless.PadlessError, match="as it comes order of this data cannot follow `packing`"):
        steps_of(packing=True)
