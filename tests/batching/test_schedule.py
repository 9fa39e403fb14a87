"""Runs that change their batch size, weights or sources, planned or at a resume."""

import itertools
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import padless
from helpers import ROOT, ask, command, run_config, save_yaml, sequences, words, write_rows
from padless.__main__ import main

FIRST = {"a": 10, "b": 100, "c": 200, "d": 300}


def source(name, rows=20, seed=0, **keys):
    """A row's first token tells its source and its number."""
    draw = random.Random(f"{name}{seed}")
    lines = [
        {"prompt": words([FIRST[name] + row, *[3] * draw.randint(0, 9)]), "response": words([4] * draw.randint(1, 12))}
        for row in range(rows)
    ]
    return {"name": name, "path": write_rows(f"{name}.jsonl", lines), **keys}


def name_of(token):
    return max((first, name) for name, first in FIRST.items() if first <= token)[1]


class Job:
    """`Steps` on some ranks, and the first tokens of every step so far."""

    def __init__(self, tokenizer, dataset, batch=4, *, ranks=1, after=None, **keys):
        self.dataset, self.fed = {"max_seq_len": 32, "on_change": "continue", **dataset}, []
        self.ranks = [
            padless.Steps(
                "finetuning", tokenizer, self.dataset, global_batch_size=batch, rank=n, world_size=ranks, **keys
            )
            for n in range(ranks)
        ]
        self.targets = Counter()
        if after:
            self.fed = list(after.fed)
            self.load(after.state)

    def load(self, state):
        for each in self.ranks:
            each.load_state_dict(json.loads(json.dumps(state)))

    @property
    def state(self):
        return self.ranks[0].state_dict()

    def take(self, count):
        end = len(self.fed) + count
        while len(self.fed) < end:
            for step in zip(*self.ranks, strict=True):
                batches = [batch for own in step for batch in own]
                self.fed.append(sorted(tokens[0] for batch in batches for tokens in sequences(batch)))
                for batch in batches:
                    for tokens, targets in zip(sequences(batch), batch["padless"].targets, strict=True):
                        self.targets[name_of(tokens[0])] += targets
                if len(self.fed) == end:
                    break
        return self

    def finish_epoch(self):
        return self.take(len(self.ranks[0]) - self.state["step"] % len(self.ranks[0]))


def assert_once_a_pass(fed, sizes):
    """At the end of every step, no row is more than one turn ahead of another of its source."""
    seen = Counter()
    for number, step in enumerate(fed, 1):
        seen.update(step)
        for name, size in sizes.items():
            counts = [seen[FIRST[name] + row] for row in range(size)]
            assert max(counts) - min(counts) <= 1, (number, name)


@st.composite
def legs(draw):
    names = draw(st.lists(st.sampled_from("abc"), min_size=1, max_size=3, unique=True))
    key = draw(st.sampled_from(["weight", "repeat", None]))
    values = st.sampled_from([1, 2, 3] if key == "weight" else [0.3, 1, 1.5, 2])
    mix = {name: {key: draw(values)} if key else {} for name in names}
    ranks = draw(st.integers(1, 3))
    return mix, ranks, ranks * draw(st.integers(1, 3)), draw(st.integers(0, 14))


@settings(max_examples=30)
@given(st.lists(legs(), min_size=2, max_size=4), st.booleans(), st.booleans(), st.booleans(), st.data())
def test_each_row_comes_once_a_pass_and_show_and_find_agree(numbers, tiny, run, packing, shuffle, groups, data):
    sizes, job = {"a": 13, "b": 22, "c": 7}, None
    for mix, ranks, batch, steps in run:
        sources = [source(name, sizes[name], **keys) for name, keys in mix.items()]
        dataset = {"sources": sources, "packing": packing, "shuffle": shuffle, "group_by_prefix": groups}
        job = Job(numbers, dataset, batch, ranks=ranks, after=job, seed=5).take(steps)
    state = job.take(1).state
    assert Job(numbers, dataset, batch, after=job, seed=5).take(9).fed == job.take(9).fed
    assert_once_a_pass(job.fed, sizes)

    Path("state.json").write_text(json.dumps(state))
    config = run_config(tiny, job.dataset, global_train_batch_size=batch, max_duration=f"{len(job.fed)}ba")
    asked = save_yaml(config), "--checkpoint", "state.json"
    step = data.draw(st.integers(1, len(job.fed)))
    shown = ask("show", *asked, "--step", step, main=main)
    assert sorted(FIRST[each["source"]] + each["row"] - 1 for each in shown) == job.fed[step - 1]
    token = data.draw(st.sampled_from(job.fed[step - 1]))
    name = name_of(token)
    found = ask("find", *asked, "--file", f"{name}.jsonl", "--row", token - FIRST[name] + 1, main=main)
    assert [each["step"] for each in found] == [n for n, own in enumerate(job.fed, 1) for each in own if each == token]


@pytest.mark.parametrize("way", [{}, {"lazy": True}], ids=str)
def test_another_batch_size_cuts_the_same_order_anew(numbers, way):
    dataset = {"path": source("a")["path"], "shuffle": True, **way}
    order = [token for (token,) in Job(numbers, dataset, 1).take(40).fed]
    job = Job(numbers, dataset, 6, ranks=2, after=Job(numbers, dataset).take(3))
    assert len(job.ranks[0]) == 5
    edges = [0, 4, 8, 12, 18, 20, 26, 32, 38, 40]
    assert job.take(6).fed == [sorted(order[a:b]) for a, b in itertools.pairwise(edges)]
    assert (job.ranks[0].epoch, len(job.ranks[0])) == (2, 4)


@pytest.mark.parametrize("packing", [False, True])
def test_the_epoch_of_a_new_source_has_every_row_once(numbers, packing):
    keys = {"shuffle": True, "packing": packing}
    before = Job(numbers, {"path": source("a")["path"], **keys}, 2).take(2)
    job = Job(numbers, {"sources": [source("a"), source("b", 9)], **keys}, 3, after=before).finish_epoch()
    assert sorted(token for step in job.fed for token in step) == [*range(10, 30), *range(100, 109)]


def test_a_changed_source_starts_afresh_and_its_old_rows_are_still_shown(numbers, tiny, caplog):
    before = Job(numbers, {"sources": [source("a"), source("b")], "shuffle": True}).take(4)
    job = Job(
        numbers, {"sources": [source("a"), source("b", 12, seed=1)], "shuffle": True}, after=before
    ).finish_epoch()
    assert "`b` has changed since the checkpoint, so that source starts afresh" in caplog.text
    assert sorted(token for step in job.fed[4:] for token in step if token >= 100) == list(range(100, 112))
    assert sorted(token for step in job.fed for token in step if token < 100) == list(range(10, 30))
    Path("state.json").write_text(json.dumps(job.state))
    asked = "show", save_yaml(run_config(tiny, job.dataset, seed=17)), "--checkpoint", "state.json", "--step", 2
    assert sorted(int(each["text"].split()[0]) for each in ask(*asked, main=main)) == job.fed[1]
    shutil.rmtree("cache")
    assert "The earlier data of `b` is neither" in command(*asked, main=main)[2]


@pytest.mark.parametrize("packing", [False, True])
def test_a_removed_source_is_not_needed_to_go_on(numbers, packing):
    keys = {"shuffle": True, "packing": packing}
    before = Job(numbers, {"sources": [source("b"), source("a")], **keys}, 2).take(3)
    Path("b.jsonl").unlink()
    shutil.rmtree("cache")
    job = Job(numbers, {"sources": [source("a")], **keys}, 2, after=before).finish_epoch()
    assert sorted(token for step in job.fed for token in step if token < 100) == list(range(10, 30))


def test_a_refusal_lists_each_change_in_the_users_terms(numbers):
    before = Job(numbers, {"sources": [source("a", weight=1), source("b", weight=2), source("c", weight=1)]}).take(1)
    sources = [source("a", weight=3), source("c", 9, weight=1), source("d", weight=1)]
    with pytest.raises(padless.PadlessError, match="on_change: continue") as error:
        Job(numbers, {"sources": sources, "on_change": None}, 8, after=before)
    batch, weight, data, *others = (line.strip() for line in str(error.value).splitlines()[1:-1])
    assert (batch, weight) == ("global_batch_size: was 4, is 8", "weight of `a`: was 1, is 3")
    assert data.startswith("data of `c`: was 20 sequences of checksum") and ", is 9 sequences" in data
    assert others == ["source `d`: was absent, is present", "source `b`: was present, is absent"]


def test_renamed_or_reordered_sources_and_doubled_weights_are_no_change(numbers):
    before = Job(numbers, {"sources": [source("a", weight=1), source("b", weight=2)], "shuffle": True}).take(3)
    sources = [source("b", weight=4), {**source("a", weight=2), "name": "renamed"}]
    job = Job(numbers, {"sources": sources, "shuffle": True, "on_change": "error"}, after=before)
    assert job.take(20).fed == before.take(20).fed


@pytest.mark.parametrize(
    ("keys", "change"),
    [
        ({"packing": True}, "packing: was false, is true"),
        ({"shuffle": True}, "shuffle: was false, is true"),
        ({"max_seq_len": 40}, "max_seq_len: was 32, is 40"),
        ({"lazy": True}, "way of reading: was prepared, is lazy"),
    ],
)
def test_what_cannot_be_continued_exactly_is_refused(numbers, keys, change):
    dataset = {"path": source("a")["path"]}
    with pytest.raises(padless.PadlessError, match=change):
        Job(numbers, {**dataset, **keys}, after=Job(numbers, dataset).take(1))


def test_lazy_data_cannot_change_its_content(numbers):
    before = Job(numbers, {"path": source("a")["path"], "lazy": True}).take(1)
    with pytest.raises(padless.PadlessError, match="data: was"):
        Job(numbers, {"path": source("a", 21)["path"], "lazy": True}, after=before)


@pytest.mark.parametrize("keys", [{}, {"packing": True}, {"group_by_prefix": True}, {"shuffle": False}], ids=str)
@pytest.mark.parametrize("fraction", [0.1, 0.25, 0.37, 0.8])
def test_every_row_has_its_turn_in_any_run_of_enough_epochs(numbers, fraction, keys):
    job = Job(numbers, {"sources": [source("a", 400, repeat=fraction)], "shuffle": True, **keys}, 64)
    epochs = []
    for _ in range(25):
        done = len(job.fed)
        epochs.append({token for step in job.finish_epoch().fed[done:] for token in step})
    turns = int(np.ceil(1 / fraction))
    assert all(len(set().union(*epochs[first : first + turns])) == 400 for first in range(25 - turns))


def weighted():
    return [source("a", 80, weight=3), source("b", 60, weight=1)]


@pytest.mark.parametrize("at", ["20ba", "0.5dur", "tokens"])
@pytest.mark.parametrize("packing", [False, True])
def test_a_stage_changes_the_shares_at_its_time_and_resumes(numbers, tiny, at, packing):
    dataset = {"sources": weighted(), "shuffle": True, "packing": packing, "on_change": "error"}
    plain = Job(numbers, dataset, 8).take(20)
    if at == "tokens":
        config = run_config(tiny, plain.dataset, seed=17, global_train_batch_size=8, max_duration="20ba")
        at = f"{ask('plan', save_yaml(config), main=main)['run']['tokens']}tok"
    dataset["stages"] = [{"at": at, "weights": {"a": 1, "b": 4}}, {"at": "35ba", "weights": {"a": 0, "b": 1}}]
    job = Job(numbers, dataset, 8, max_duration="40ba").take(20)
    assert job.fed == plain.fed
    job.targets.clear()
    resumed = Job(numbers, dataset, 8, ranks=2, after=job.take(7), max_duration="40ba").take(13)
    assert job.take(8).targets["a"] / job.targets.total() == pytest.approx(0.2, abs=0.02)
    assert resumed.fed == job.take(5).fed
    assert min(token for step in job.fed[35:] for token in step) >= 100
    assert len(job.ranks[0]) == len(plain.ranks[0])
    assert_once_a_pass(job.fed, {"a": 80, "b": 60})

    config = run_config(tiny, job.dataset, seed=17, global_train_batch_size=8, max_duration="40ba")
    stages = ask("plan", save_yaml(config), main=main)["stages"]
    assert [(each["first_step"], each["last_step"]) for each in stages] == [(1, 20), (21, 35), (36, 40)]
    assert [each["sources"][0]["share"] for each in stages] == pytest.approx([0.75, 0.2, 0], abs=0.01)
    repeats = sum(each["sources"][1]["repeats"] for each in stages)
    assert repeats == pytest.approx(sum(token >= 100 for step in job.fed for token in step) / 60, abs=0.05)


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ([{"at": 5, "weights": {"a": 1, "b": 1}}], "2000ba"),
        ([{"at": "5ba", "weights": {"a": 1, "bb": 1}}], "Did you mean `b`"),
        ([{"at": "5ba", "weights": {"a": 1}}], "lacks `b`"),
        ([{"at": "5ba", "weights": {"a": 0, "b": 0}}], "all 0"),
        ([{"at": "5ba", "weights": {"a": 1, "b": 1e-6}}], "too small"),
        ([{"at": "0.5dur", "weights": {"a": 1, "b": 1}}], "needs `max_duration`"),
        ([{"at": at, "weights": {"a": 1, "b": 1}} for at in ("9ba", "5ba")], "in order"),
        ([{"at": "1e30ba", "weights": {"a": 1, "b": 1}}], "2000ba"),
    ],
)
def test_a_wrong_stage_is_named(numbers, stages, cause):
    with pytest.raises(padless.PadlessError, match=cause):
        Job(numbers, {"sources": weighted(), "stages": stages})


@pytest.mark.parametrize("way", [{}, {"lazy": True}, {"packing": True}], ids=str)
def test_a_skipped_step_is_empty_and_moves_no_other(numbers, tiny, way, caplog):
    dataset = {"path": source("a")["path"], "shuffle": True, "on_change": "error", **way}
    plain = Job(numbers, dataset, 2).take(14).fed
    before = Job(numbers, {**dataset, "skip_steps": [2]}, 2).take(4)
    job = Job(numbers, {**dataset, "skip_steps": [3, 5, 12]}, 2, ranks=2, after=before).take(10)
    assert job.fed == [[] if number in (2, 5, 12) else step for number, step in enumerate(plain, 1)]
    assert "names step 3, which is already trained" in caplog.text
    Path("state.json").write_text(json.dumps(job.state))
    config = run_config(tiny, job.dataset, seed=17, global_train_batch_size=2, max_duration="14ba")
    plan = ask("plan", save_yaml(config), "--checkpoint", "state.json", main=main)
    left_out = len(plain[1] + plain[4] + plain[11])
    assert (plan["skipped_steps"], plan["skipped_sequences"]) == (3, left_out)
    assert plan["run"]["samples"] == sum(map(len, job.fed))
    assert (
        plan["tokens"]["read"]
        == ask("plan", "run.yaml", "train_loader.dataset.skip_steps=[]", main=main)["tokens"]["read"]
    )


def test_workers_follow_a_state_that_is_loaded_after_they_start(numbers):
    dataset = {"path": source("a")["path"], "shuffle": True}
    before = Job(numbers, dataset, 2).take(3)
    job = Job(numbers, dataset, 4, num_workers=1).take(5)
    job.load(before.state)
    assert job.take(3).fed[5:] == Job(numbers, dataset, 4, after=before).take(3).fed[3:]
    job.ranks[0]._loader._iterator = None


FORMATS = ROOT / "tests" / "formats"
MIXES = json.loads((FORMATS / "1" / "mixes.json").read_text())


@pytest.fixture(params=MIXES, ids=lambda run: str(run["dataset"]))
def old(request):
    for name in ("rows.jsonl", "other.jsonl"):
        shutil.copy(FORMATS / "1" / name, name)
    return request.param


def test_a_mix_of_version_1_resumes_in_its_order_also_when_saved_again(numbers, old):
    dataset, rest = {**old["dataset"], "on_change": "error"}, list(map(sorted, old["steps"][old["done"] :]))
    job = Job(numbers, dataset)
    job.load(old["state"])
    assert Job(numbers, dataset, after=job.take(2)).take(len(rest) - 2).fed == rest


@pytest.mark.parametrize("keeps_b", [True, False])
def test_a_mix_of_version_1_goes_on_with_other_sources(numbers, old, keeps_b):
    Job(numbers, old["dataset"])  # Version 1 does not list its sources, so one that is removed is found in the cache.
    a, b = ({"name": each["name"], "path": each["path"]} for each in old["dataset"]["sources"])
    job = Job(numbers, {**old["dataset"], "sources": [source("c", 5), *[b] * keeps_b, a]}, 6)
    job.load(old["state"])
    is_slow = "weight" in old["dataset"]["sources"][0] or "repeat" in old["dataset"]["sources"][0]
    seen = {token for step in old["steps"][0 if is_slow else old["done"] - 3 : old["done"]] for token in step}
    lacking = sorted(set(range(10, 34)) - seen)
    following = [[token for token in step if token < 100] for step in job.take(30).fed]
    count = next(n for n in range(31) if sum(map(len, following[:n])) >= len(lacking))
    assert lacking and set(lacking) <= {token for step in following[:count] for token in step}


@pytest.mark.parametrize(
    "run",
    [run for version in "23" for run in json.loads((FORMATS / version / "mixes.json").read_text())],
    ids=lambda run: str(run["dataset"])[:150],
)
def test_the_order_and_the_history_of_later_versions_never_change(numbers, run, monkeypatch):
    monkeypatch.chdir(FORMATS / "1")
    job = Job(numbers, {**run["dataset"], "on_change": "error"}, 5)
    job.load(run["state"])
    assert job.take(25).fed == list(map(sorted, run["steps"]))


def test_a_stage_that_has_begun_stays_so_in_a_longer_run_with_another_mix(numbers, caplog):
    stages = [{"at": "0.5dur", "weights": {"a": 0, "b": 1}}]
    before = Job(numbers, {"sources": weighted(), "stages": stages}, max_duration="8ba").take(6)
    sources = [source("a", 80, weight=9), weighted()[1]]
    job = Job(numbers, {"sources": sources, "stages": stages}, after=before, max_duration="20ba").take(4)
    assert min(token for step in job.fed[4:] for token in step) >= 100
    assert "The stage at 0.5dur has begun, so its weights hold" in caplog.text
    renamed = {"sources": [sources[0], {**sources[1], "name": "z"}], "on_change": "error"}
    renamed["stages"] = [{"at": "0.5dur", "weights": {"a": 0, "z": 1}}]
    assert Job(numbers, renamed, after=job, max_duration="20ba").take(3).fed == job.take(3).fed


def test_plan_warns_of_stages_and_skipped_steps_that_never_come(tiny):
    stages = [{"at": at, "weights": {"a": 1, "b": 1}} for at in ("9ba", "50tok", "500ba")]
    dataset = {"sources": weighted(), "stages": stages, "skip_steps": [*range(1, 3), 400]}
    _, output, notices = command("plan", save_yaml(run_config(tiny, dataset, max_duration="20ba")), main=main)
    assert "before step 400 of `skip_steps`" in output and "before the stage at 500ba" in output
    assert "Skipped     2 steps" in output and "The stage at 50tok comes before" in notices
