"""Small sources get their shares, however short the stages and the epochs are."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import padless
from helpers import sequences, words, write_rows
from padless.batching import timeline

pytestmark = pytest.mark.quick

MARKS = {"large": 10, "small": 11, "third": 12}


def source(name, rows, **keys):
    """Every row has four tokens, and its first tells its source."""
    lines = [{"text": words([MARKS[name], 100 + row % 400, 100 + row // 400])} for row in range(rows)]
    return {"name": name, "path": write_rows(f"{name}.jsonl", lines), **keys}


def steps_of(numbers, dataset, batch_size, state=None):
    steps = padless.Steps("text", numbers, {"max_seq_len": 16, **dataset}, global_batch_size=batch_size)
    if state:
        steps.load_state_dict(state)
    return steps


def take(steps, count):
    """Returns the first tokens of each step's sequences."""
    taken = []
    while len(taken) < count:
        for step in steps:
            taken.append([tokens[0] for batch in step for tokens in sequences(batch)])
            if len(taken) == count:
                break
    return taken


def test_short_stages_do_not_starve_a_small_source(numbers):
    weights = {"large": 99, "small": 1}
    sources = [source("large", 5000, weight=99), source("small", 500, weight=1)]
    stages = [{"at": f"{stage}ba", "weights": weights} for stage in range(1, 110)]
    taken = take(steps_of(numbers, {"sources": sources, "stages": stages, "shuffle": True}, 40), 110)
    assert sum(step.count(MARKS["small"]) for step in taken) == 44


@settings(max_examples=12)
@given(
    st.lists(st.tuples(*[st.sampled_from([0, 1, 7, 200])] * 3).filter(any), min_size=1, max_size=4), st.integers(1, 5)
)
def test_each_source_stays_within_two_rows_of_its_shares(numbers, cycle, batch_size):
    all_weights = (cycle * 60)[:60]
    stages = [
        {"at": f"{stage}ba", "weights": dict(zip(MARKS, weights, strict=True))}
        for stage, weights in enumerate(all_weights)
    ]
    sources = [source(name, 800, weight=1) for name in MARKS]
    counts, due = Counter(), Counter()
    taken = take(steps_of(numbers, {"sources": sources, "stages": stages}, batch_size), 60)
    for step, weights in zip(taken, all_weights, strict=True):
        counts.update(step)
        due.update(
            {mark: batch_size * weight / sum(weights) for mark, weight in zip(MARKS.values(), weights, strict=True)}
        )
        assert all(abs(counts[mark] - due[mark]) < 2 for mark in MARKS.values())


def test_frequent_changes_at_resumes_do_not_starve_it_either(numbers):
    state, small = None, 0
    for launch in range(20):
        sources = [source("large", 3000, weight=98 + launch % 2), source("small", 300, weight=1)]
        steps = steps_of(numbers, {"sources": sources, "on_change": "continue"}, 30, state)
        small += take(steps, 1)[0].count(MARKS["small"])
        state = steps.state_dict()
    assert small == 6


@pytest.mark.parametrize(("repeat", "passes"), [(0.25, 2), (1.5, 12)])
@pytest.mark.parametrize("large_rows", [0, 8, 12])
def test_a_fractional_repeat_of_one_pack_makes_that_many_passes(numbers, repeat, passes, large_rows):
    sources = [source("small", 3, repeat=repeat), *([source("large", large_rows)] if large_rows else [])]
    steps = steps_of(numbers, {"sources": sources, "packing": True, "shuffle": True}, 2)
    taken = [list(step) for _ in range(8) for step in steps]
    fed = Counter(tokens[0] for step in taken for batch in step for tokens in sequences(batch))
    assert fed == Counter({MARKS["small"]: 3 * passes, MARKS["large"]: 8 * large_rows})
    assert all(sequences(step[0]) for step in taken if step)  # A step with nothing to train has no microbatch.


def test_planning_a_stage_does_not_go_through_all_earlier_ones(numbers, monkeypatch):
    sizes, original = [], timeline.Timeline.__init__

    def counting(self, stages, *arguments, **keys):
        sizes.append(len(stages))
        original(self, stages, *arguments, **keys)

    monkeypatch.setattr(timeline.Timeline, "__init__", counting)
    stages = [{"at": f"{stage}ba", "weights": {"large": 1, "small": stage}} for stage in range(1, 201)]
    steps_of(numbers, {"sources": [source("large", 400), source("small", 400)], "stages": stages}, 4)
    assert 200 < sum(sizes) < 200 * 10
