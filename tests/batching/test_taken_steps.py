"""One rule says which step is next, for a loop and for a saved state: none is lost, and none is trained twice."""

import functools
import re
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from helpers import pairs, sequences, write_rows
from padless import PadlessError, Steps

pytestmark = pytest.mark.quick

STEPS_IN_EPOCH = 4


def steps_of(tokenizer, num_workers=0, **dataset):
    if not Path("a.jsonl").exists():
        write_rows("a.jsonl", pairs(6 * STEPS_IN_EPOCH, 20))
    dataset = {"path": "a.jsonl", "max_seq_len": 48, "shuffle": True, **dataset}
    return Steps("finetuning", tokenizer, dataset, global_batch_size=6, microbatch_size=1, num_workers=num_workers)


def trained(microbatches):
    return sorted(sequence for microbatch in microbatches for sequence in sequences(microbatch))


def number_in(state):
    return state["epoch"] * STEPS_IN_EPOCH + state["step"]


WAYS_TO_TRAIN = [
    trained,
    lambda step: trained(step[index] for index in range(len(step))),
    lambda step: trained(reversed(step)),
    lambda step: trained([*step[:-1], step[-1]]),
    lambda step: trained(microbatch for _, microbatch in zip(range(len(step)), step, strict=False)),
]


@pytest.mark.parametrize("dataset", [{}, {"lazy": True}], ids=str)
def test_no_step_is_lost_or_repeated_through_loops_breaks_peeks_saves_and_loads(numbers, dataset):
    unbroken, expected = steps_of(numbers, **dataset), []

    def step_number(number):
        while len(expected) <= number:
            expected.extend(map(trained, unbroken))
        return expected[number]

    class Run(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.steps, self.loops, self.next_number = steps_of(numbers, **dataset), {}, 0
            self.saved = [(self.steps.state_dict(), 0)]

        def ask(self, loop):
            step = next(self.loops.get(loop, iter(())), None)
            if step is None:
                self.loops[loop] = iter(self.steps)
                step = next(self.loops[loop])
            return step

        @rule(loop=st.integers(0, 1), train=st.sampled_from(WAYS_TO_TRAIN))
        def train_a_step(self, loop, train):
            assert train(self.ask(loop)) == step_number(self.next_number)
            self.next_number += 1

        @rule(loop=st.integers(0, 1))
        def break_at_the_top(self, loop):
            self.ask(loop)
            del self.loops[loop]

        @rule(loop=st.integers(0, 1))
        def break_within_a_step(self, loop):
            step = self.ask(loop)
            next(iter(step))
            self.next_number += len(step) == 1
            del self.loops[loop]

        @rule()
        def peek(self):
            assert len(next(iter(self.steps))) > 0

        @rule(count=st.integers(0, 5))
        def zip_with_a_range(self, count):
            for step, _ in zip(self.steps, range(count), strict=False):
                assert trained(step) == step_number(self.next_number)
                self.next_number += 1

        @rule()
        def pass_over_the_rest_of_the_epoch(self):
            assert len(list(self.steps)) == STEPS_IN_EPOCH - self.next_number % STEPS_IN_EPOCH
            self.next_number += STEPS_IN_EPOCH - self.next_number % STEPS_IN_EPOCH

        @rule()
        def save(self):
            self.saved.append((self.steps.state_dict(), self.next_number))

        @precondition(lambda self: self.next_number)
        @rule(data=st.data(), is_new_process=st.booleans())
        def load(self, data, is_new_process):
            if is_new_process:
                self.steps, self.loops = steps_of(numbers, **dataset), {}
            state, self.next_number = data.draw(st.sampled_from(self.saved))
            self.steps.load_state_dict(state)

        @invariant()
        def the_state_names_the_next_step(self):
            assert number_in(self.steps.state_dict()) == self.next_number
            assert self.steps.epoch == self.next_number // STEPS_IN_EPOCH

    run_state_machine_as_test(Run, settings=settings(max_examples=20, stateful_step_count=25))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_roll_back_inside_a_loop_goes_on_from_the_loaded_step(numbers, num_workers):
    reference = steps_of(numbers)
    expected = [trained(step) for _ in range(2) for step in reference]
    steps, seen = steps_of(numbers, num_workers), []
    for _ in range(2):
        for step in steps:
            seen.append(trained(step))
            if len(seen) == 2:
                state = steps.state_dict()
            if len(seen) == 6:
                steps.load_state_dict(state)
    assert seen == expected[:6] + expected[2:]


def test_a_step_that_two_loops_hold_is_trained_once(numbers):
    steps = steps_of(numbers)
    first_loop, second_loop = iter(steps), iter(steps)
    first, second = next(first_loop), next(second_loop)
    trained(first)
    with pytest.raises(PadlessError, match="trained twice"):
        trained(second)


def test_a_skipped_step_is_taken_once_it_is_seen_to_be_empty(numbers):
    steps = steps_of(numbers, skip_steps=[1])
    step = next(iter(steps))
    assert number_in(steps.state_dict()) == 0
    assert not step
    assert number_in(steps.state_dict()) == 1


def shorter_than(row, limit):
    return row if len(row["prompt"]) < limit else None


def closed_over(limit):
    return lambda row: shorter_than(row, limit)


class Filter:
    def __init__(self, limit):
        self.limits = {"prompt": limit}

    def __call__(self, row):
        return shorter_than(row, self.limits["prompt"])


def by_pattern(limit):
    pattern = re.compile(f".{{{limit}}}")
    return lambda row, pattern=pattern: None if pattern.match(row["prompt"]) else row


LIMIT = 0


def by_global(limit):
    sys.modules[__name__].LIMIT = limit
    return lambda row: shorter_than(row, LIMIT)


FILTERS = {
    "partial": lambda limit: functools.partial(shorter_than, limit=limit),
    "closure": closed_over,
    "object": Filter,
    "method": lambda limit: Filter(limit).__call__,
    "default": by_pattern,
    "global": by_global,
}


@pytest.mark.parametrize("make", FILTERS.values(), ids=FILTERS)
def test_lazy_data_does_not_resume_under_a_filter_with_other_arguments(numbers, make):
    state = steps_of(numbers, lazy=True, preprocessing_fn=make(500)).state_dict()
    steps_of(numbers, lazy=True, preprocessing_fn=make(500)).load_state_dict(state)
    with pytest.raises(PadlessError, match="values of `preprocessing_fn`"):
        steps_of(numbers, lazy=True, preprocessing_fn=make(30)).load_state_dict(state)
    steps_of(numbers, lazy=True, preprocessing_fn=make(30), on_change="continue").load_state_dict(state)


ROWS = pairs(2000)


@pytest.mark.parametrize(
    ("kind", "dataset"),
    [
        (ROWS, {}),
        ("finetuning", ROWS),
        ("finetuning", {"path": ROWS, "max_seq_len": 8}),
        ("finetuning", {"path": str(ROWS), "max_seq_len": 8}),
        ("finetuning", {"path": "one_row.jsonl", "max_seq_len": 8}),
        ("finetuning", {"examples": ROWS, "max_seq_len": 8}),
        ("finetuning", {"sources": ROWS, "max_seq_len": 8}),
        ("finetuning", {"path": "a.jsonl", "max_seq_len": 8, "preprocessing_fn": ROWS}),
    ],
    ids=["kind", "dataset", "path", "text as path", "within a row", "examples", "sources", "preprocessing_fn"],
)
def test_an_error_does_not_print_a_whole_data_set(numbers, kind, dataset):
    write_rows("a.jsonl", ROWS[:4])
    write_rows("one_row.jsonl", [{"messages": [{"role": str(ROWS), "content": "5"}]}])
    with pytest.raises(PadlessError) as error:
        Steps(kind, numbers, dataset, global_batch_size=2)
    assert len(str(error.value)) < 1100
