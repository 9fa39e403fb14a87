"""Streams that go through stages, and that change at a resume."""

import gc
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import padless
from helpers import ROOT, ask, closing_streams, command, run_config, save_yaml, sequences, words, write_mds

FIRST = {"a": 10, "b": 100, "c": 200, "d": 300}
SIZES = {"a": 60, "b": 45, "c": 24, "d": 18}


def stream(name, **keys):
    """A row's first token tells its stream and its number."""
    if not Path(name).exists():
        rows = [{"text": words([FIRST[name] + row, *[3] * (row * 5 % 7 + 1)])} for row in range(SIZES[name])]
        write_mds(name, rows, {"text": "str"}, size_limit=330)
    return {"remote": name, **keys}


def name_of(token):
    return max((first, name) for name, first in FIRST.items() if first <= token)[1]


class Run:
    """The first tokens of every step of a run, and its state."""

    def __init__(self, tokenizer):
        self.tokenizer, self.fed, self.by_rank, self.state = tokenizer, [], [], None

    def launch(self, dataset, count, batch_size=4, ranks=1, **keys):
        self.dataset, self.batch_size = {"max_seq_len": 16, "on_change": "continue", **dataset}, batch_size
        gc.collect()
        with closing_streams():
            loaders = [
                padless.Steps(
                    "text",
                    self.tokenizer,
                    {**self.dataset, "cache_dir": f"cache/node{rank}"},
                    global_batch_size=batch_size,
                    rank=rank,
                    world_size=ranks,
                    seed=5,
                    **keys,
                )
                for rank in range(ranks)
            ]
            for loader in loaders if self.state else ():
                loader.load_state_dict(self.state)
            end = len(self.fed) + count
            while len(self.fed) < end:
                for step in zip(*loaders, strict=True):
                    self.by_rank.append([[row[0] for batch in own for row in sequences(batch)] for own in step])
                    self.fed.append(sorted(token for own in self.by_rank[-1] for token in own))
                    if len(self.fed) == end:
                        break
            self.state = json.loads(json.dumps(loaders[0].state_dict()))
        return self

    def counts(self, first, last):
        return Counter(name_of(token) for step in self.fed[first:last] for token in step)

    def ask(self, tiny, name, *arguments):
        Path("state.json").write_text(json.dumps(self.state))
        keys = {"global_train_batch_size": self.batch_size, "max_duration": f"{len(self.fed)}ba"}
        path = save_yaml(run_config(tiny, self.dataset, loader_name="padless_text", **keys))
        return ask(name, path, "--checkpoint", "state.json", *arguments)

    def assert_once_a_pass(self):
        """At the end of every step, no row is more than one turn ahead of another of its stream."""
        seen = Counter()
        for step in self.fed:
            seen.update(step)
            for name, size in SIZES.items():
                counts = [seen[FIRST[name] + row] for row in range(size)]
                assert max(counts) - min(counts) <= 1

    def assert_commands_agree(self, tiny, steps, tokens):
        for step in steps:
            shown = self.ask(tiny, "show", "--step", step)
            assert sorted(FIRST[entry["source"]] + entry["row"] - 1 for entry in shown) == self.fed[step - 1]
        for token in tokens:
            name = name_of(token)
            found = self.ask(tiny, "find", "--file", name, "--row", token - FIRST[name] + 1)
            turns = [number for number, step in enumerate(self.fed, 1) for fed in step if fed == token]
            assert [entry["step"] for entry in found] == turns


def size_of_shards(*folders):
    return sum(path.stat().st_size for folder in folders for path in Path(folder).rglob("*.mds"))


def test_three_streams_go_through_two_stages_and_a_changed_resume_with_a_small_cache(numbers, tiny):
    streams = {name: stream(name, proportion=weight) for name, weight in (("a", 3), ("b", 1), ("c", 0))}
    stages = [{"at": "8ba", "weights": {"a": 1, "b": 1, "c": 2}}, {"at": "14ba", "weights": {"a": 0, "b": 1, "c": 1}}]
    indexes = sum(Path(name, "index.json").stat().st_size for name in streams)
    keys = {"shuffle": True, "shuffle_block_size": 16, "cache_limit": indexes + 2500, "num_canonical_nodes": 2}
    run = Run(numbers).launch({"streams": streams, "stages": stages, **keys}, 20, 8, ranks=2)
    assert [run.counts(*steps) for steps in ((0, 8), (8, 14))] == [{"a": 48, "b": 16}, {"a": 12, "b": 12, "c": 24}]
    assert run.counts(14, 20).keys() == {"b", "c"}
    assert 0 < size_of_shards("cache/node0") <= 2500 < size_of_shards(*streams)

    streams = {"d": stream("d", proportion=1), "a": stream("a", proportion=2), "c": stream("c", proportion=1)}
    run.launch({"streams": streams, **keys}, 24, 6, ranks=3)
    assert run.counts(20, 44)["a"] == pytest.approx(run.counts(20, 44).total() / 2, abs=1.5)
    run.assert_once_a_pass()
    assert {token for step in run.fed for token in step} == {FIRST[n] + row for n in SIZES for row in range(SIZES[n])}
    run.assert_commands_agree(tiny, (1, 9, 15, 20, 21, 44), (10, 130, 205, 317))


@st.composite
def launches(draw):
    names = draw(st.lists(st.sampled_from("abc"), min_size=1, max_size=3, unique=True))
    key = draw(st.sampled_from(["proportion", "repeat"]))
    weights = {name: draw(st.sampled_from([1, 2, 3] if key == "proportion" else [0.3, 1, 1.5])) for name in names}
    return key, weights, draw(st.integers(3, 9)), draw(st.integers(1, 14))


@settings(max_examples=6)
@given(st.lists(launches(), min_size=1, max_size=3), st.booleans(), st.booleans(), st.integers(1, 30))
def test_after_streamings_own_order_each_row_still_comes_once_a_pass(numbers, tiny, later, packing, shuffle, steps):
    keys = {"packing": packing, "shuffle": shuffle, "num_canonical_nodes": 2}
    run = Run(numbers).launch({"streams": {name: {"local": stream(name)["remote"]} for name in "ab"}, **keys}, steps)
    for key, weights, batch_size, count in later:
        streams = {name: {"local": stream(name)["remote"], key: weight} for name, weight in weights.items()}
        run.launch({"streams": streams, **keys}, count, batch_size)
    state, done = run.state, len(run.fed)
    following = run.launch(run.dataset, 9, run.batch_size).fed[done:]
    run.assert_once_a_pass()
    run.assert_commands_agree(tiny, (1, len(run.fed)), (run.fed[0][0],))
    run.state = state
    assert run.launch({**run.dataset, "on_change": "error"}, 9, run.batch_size, ranks=2).fed[-9:] == following


def test_a_removed_stream_is_not_needed_to_go_on(numbers):
    run = Run(numbers).launch({"streams": {"a": stream("a"), "b": stream("b")}, "shuffle": True}, 10)
    shutil.rmtree("a")
    shutil.rmtree("cache")
    run.launch({"streams": {"a": None, "b": stream("b")}, "shuffle": True}, 20)
    run.assert_once_a_pass()
    assert run.counts(0, 30)["b"] > SIZES["b"]


def test_a_change_is_refused_unless_it_is_asked_for_and_another_listing_is_none(numbers):
    streams = {"a": stream("a", proportion=1), "b": stream("b", proportion=2)}
    keys = {"shuffle": True, "on_change": "error"}
    whole, run = (Run(numbers).launch({"streams": streams, **keys}, count) for count in (9, 3))
    with pytest.raises(padless.PadlessError, match=r"proportion of `a`: was 1, is 3\n.*`on_change: continue`"):
        run.launch({"streams": {**streams, "a": stream("a", proportion=3)}, **keys}, 1)
    reordered = {"z": stream("b", proportion=4), "a": stream("a", proportion=2)}
    assert run.launch({"streams": reordered, **keys}, 6).fed == whole.fed


@pytest.mark.parametrize("keys", [{"batching_method": "stratified"}, {"sampling_method": "fixed"}], ids=str)
def test_an_order_of_streaming_that_cannot_go_on_is_refused(numbers, keys):
    dataset = {"streams": {"a": stream("a"), "b": stream("b")}, **keys}
    with pytest.raises(padless.PadlessError, match="needs Streaming's default"):
        Run(numbers).launch({**dataset, "stages": [{"at": "2ba", "weights": {"a": 1, "b": 0}}]}, 1)
    with pytest.raises(padless.PadlessError, match="rows of each stream in an epoch: was"):
        Run(numbers).launch(dataset, 2).launch(
            {**dataset, "streams": {"a": stream("a", repeat=2), "b": stream("b")}}, 1
        )


def test_a_stage_in_tokens_begins_at_the_same_step_before_and_after_prepare(numbers, tiny):
    for name, length in (("a", 8), ("b", 4)):
        write_mds(name, [{"text": words([FIRST[name]] * (length - 1))}] * 100, {"text": "str"}, size_limit=500)
    streams = {name: stream(name, proportion=1) for name in "ab"}
    dataset = {"streams": streams, "stages": [{"at": "0.5dur", "weights": {"a": 0, "b": 1}}]}
    run = Run(numbers).launch(dataset, 14, max_duration="480tok")
    assert [step.count(FIRST["a"]) for step in run.fed] == [2] * 10 + [0] * 4
    config = run_config(tiny, run.dataset, loader_name="padless_text", max_duration="480tok")
    config["scheduler"]["t_warmup"] = "0tok"
    assert command("prepare", save_yaml(config))[0] == 0
    assert [(stage["first_step"], stage["last_step"]) for stage in ask("plan", "run.yaml")["stages"]] == [
        (1, 10),
        (11, 25),
    ]


def test_in_a_stage_each_node_keeps_to_its_own_shards(numbers):
    stages = [{"at": "0ba", "weights": {"a": 1, "c": 1}}]
    dataset = {"streams": {name: stream(name) for name in "ac"}, "stages": stages, "num_canonical_nodes": 2}
    for first, second in Run(numbers).launch(dataset, 6, 8, ranks=2).by_rank:
        halves = [
            {2 * (token - FIRST[name_of(token)]) // SIZES[name_of(token)] for token in own} for own in (first, second)
        ]
        assert halves == [{0}, {1}]


def test_a_checkpoint_that_lists_no_streams_goes_on_with_another_mix(numbers):
    dataset = {"streams": {"a": stream("a"), "b": stream("b")}, "shuffle": True}
    run = Run(numbers).launch(dataset, 11)
    fingerprint = json.loads(run.state["fingerprint"])
    released = json.loads((ROOT / "tests/formats/e860d4b/states.json").read_text())
    saved = [json.loads(own["launches"][0]["state"]["fingerprint"]) for own in released.values()]
    keys = next(own["history"].keys() for own in saved if own["way of reading"] == "streamed")
    fingerprint["history"] = {key: value for key, value in fingerprint["history"].items() if key in keys}
    assert "sources" not in fingerprint["history"]
    run.state.update(order_version=2, fingerprint=json.dumps(fingerprint))
    run.launch({**dataset, "streams": {"c": stream("c"), "b": stream("b", repeat=2), "a": stream("a")}}, 40)
    run.assert_once_a_pass()
    assert run.counts(11, 51).keys() == {"a", "b", "c"}
