"""Properties of the order, over random lengths."""

import hashlib
import io
import itertools
import json
import operator
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import real_data
from padless.batching.cost import DEFAULT_COST
from padless.batching.prefixes import find_prefixes, find_prefixes_in
from padless.batching.ranks import assign_ranks, sequences_by_rank
from padless.batching.splitting import loads_by_rank
from padless.data.store.lengths import LengthIndex, count_lengths, write_by_length
from padless.order.epoch_shuffle import EpochShuffle
from padless.order.grouping import GroupedPasses, group_source
from padless.order.passes import Passes
from padless.order.permutation import derive_key, permute

pytestmark = pytest.mark.quick

some_lengths = st.lists(st.integers(1, 40), min_size=1, max_size=120).map(np.array)


def indexed(lengths):
    histogram, order = count_lengths(lengths), io.BytesIO()
    write_by_length(lengths, histogram, order)
    return LengthIndex(histogram, np.frombuffer(order.getvalue(), "<i8"), lengths)


def plan_of(lengths, batch_size, pack_tokens=None, *, passes=1, seed=3, shuffle=True):
    items = Passes([indexed(lengths)], [passes], seed)
    return in_steps(EpochShuffle(items, seed=seed, shuffle=shuffle, pack_tokens=pack_tokens), batch_size)


def in_steps(shuffle, batch_size):
    """A shuffle, and the places of each of its steps."""
    return shuffle, np.split(np.arange(len(shuffle)), range(batch_size, len(shuffle), batch_size))


def epoch_of(plan, epoch):
    """Each step's examples, with the place of each."""
    shuffle, steps = plan
    examples, places = shuffle.examples_at(np.arange(len(shuffle)), epoch)
    bounds = np.searchsorted(places, [step[0] for step in steps[1:]])
    return list(zip(np.split(examples, bounds), np.split(places, bounds), strict=True))


@given(st.integers(1, 3000), st.integers(0, 99))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, derive_key(seed))) == list(range(size))


@given(some_lengths, st.integers(1, 9), st.sampled_from([None, 40, 64]), st.booleans(), st.integers(0, 5))
def test_an_epoch_has_each_sequence_once_in_full_steps_of_packs_that_fit(lengths, size, pack_tokens, shuffle, epoch):
    found = epoch_of(plan_of(lengths, size, pack_tokens, shuffle=shuffle), epoch)
    assert sorted(np.concatenate([sequences for sequences, _ in found])) == list(range(len(lengths)))
    assert all(len(set(packs)) == size for _, packs in found[:-1])
    assert all(np.bincount(packs, lengths[sequences]).max() <= (pack_tokens or 40) for sequences, packs in found)


@given(some_lengths)
def test_packing_needs_as_few_packs_as_best_fit_decreasing(lengths):
    rooms = []
    for length in sorted(lengths, reverse=True):
        tightest = min((room for room in rooms if room >= length), default=50)
        if tightest != 50:
            rooms.remove(tightest)
        rooms.append(tightest - length)
    assert len(plan_of(lengths, 1, 50)[0]) == len(rooms)


@given(some_lengths, st.sampled_from([0.3, 1.5, 2.0]), st.sampled_from([None, 40]))
def test_a_fraction_of_a_pass_is_spread_evenly_and_still_fits(lengths, passes, pack_tokens):
    found = epoch_of(plan_of(lengths, 4, pack_tokens, passes=passes), 1)
    seen = np.bincount(np.concatenate([sequences for sequences, _ in found]), minlength=len(lengths))
    assert int(passes) <= seen.min() <= seen.max() <= np.ceil(passes)
    assert abs(seen.sum() - passes * len(lengths)) <= 1
    assert all(np.bincount(packs, lengths[sequences]).max() <= 40 for sequences, packs in found)


@given(some_lengths, st.sampled_from([1, 2, 4]), st.integers(1, 3), st.integers(1, 3), st.booleans(), st.booleans())
def test_dealing_and_splitting_lose_nothing_and_keep_the_budget(lengths, ranks, each, micro, packing, shares):
    for sequences, packs in epoch_of(plan_of(lengths, ranks * each, 40 if packing else None), 0)[:6]:
        sizes = lengths[sequences]
        tokens = [np.full(lengths[number], number % 3) for number in sequences] if shares else None
        forest = tokens and find_prefixes(tokens)
        owners = assign_ranks(
            sizes, packs, ranks, packs_per_rank=each if packing else None, tokens_per_rank=40 * each, forest=forest
        )
        loads = loads_by_rank(sizes, sizes // 2, forest, owners, ranks)
        count = max(load.microbatches_needed(40 * micro, is_shared=shares) for load in loads)
        placed = []
        for own, load in zip(sequences_by_rank(owners, ranks), loads, strict=True):
            parts = load.split(40 * micro, count, is_shared=shares)
            assert len(parts) == count
            for part in filter(None, parts):
                saved = find_prefixes([tokens[number] for number in own[part]]).common.sum() if shares else 0
                assert sizes[own[part]].sum() - saved <= 40 * micro
            assert shares or not packing or sizes[own].sum() <= 40 * each
            placed += [own[number] for part in parts for number in part]
        assert sorted(placed) == list(range(len(sequences)))


def test_dealing_counts_attention():
    lengths = np.array([8000, *[1000] * 14])
    owners = assign_ranks(lengths, np.arange(15), 2, packs_per_rank=None, tokens_per_rank=1 << 20)
    assert Counter(owners.tolist()) == {0: 1, 1: 14}


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), min_size=1, max_size=12))
def test_shared_tokens_are_the_nodes_of_a_trie(paths):
    nodes = {tuple(path[: depth + 1]) for path in paths for depth in range(len(path))}
    forest = find_prefixes([np.repeat(path, 8) for path in paths])
    assert (forest.lengths - forest.common).sum() == 8 * len(nodes)


@pytest.mark.parametrize("dtype", [np.uint16, np.int64])
@pytest.mark.parametrize(
    ("count", "universal", "longest"), [(3, 0, None), (40, 700, None), (40, 9, 900), (1200, 30, None)]
)
def test_prefixes_are_found_wherever_the_sequences_lie(dtype, count, universal, longest):
    draw = np.random.default_rng(count + universal)
    trunk, sequences = draw.integers(1, 999, universal + 1500).astype(dtype), []
    for number in range(count):  # Only the last one parts as early as `universal`.
        kept = universal if number == count - 1 else draw.integers(universal + 1, len(trunk))
        sequences.append(
            np.append(trunk[:kept], draw.integers(2, size=draw.integers(1, 20)).astype(dtype))[
                : kept + number % 3 * 9 + 1
            ]
        )
    places = draw.permutation(count)
    tokens, lengths = np.concatenate([sequences[each] for each in places]), np.array(list(map(len, sequences)))
    starts = (np.cumsum(lengths[places]) - lengths[places])[np.argsort(places)]
    forest = find_prefixes_in(tokens, starts, lengths, longest)
    lists = [[] if longest and len(each) > longest else each.tolist() for each in sequences]

    def common(order):
        found = [
            sum(itertools.takewhile(bool, map(operator.eq, lists[a], lists[b]))) for a, b in itertools.pairwise(order)
        ]
        return [0, *(each * (each >= 8) for each in found)]

    assert forest.common.tolist() == common(forest.order)
    assert forest.common.sum() == sum(common(sorted(range(count), key=lists.__getitem__)))


def test_sequences_behind_one_prefix_are_dealt_by_what_they_add():
    tails = [50] * 7 + [600] + [50] * 17
    sequences = [np.append(np.zeros(2000, int), np.full(size, number + 1)) for number, size in enumerate(tails)]
    lengths, forest = np.array(tails) + 2000, find_prefixes(sequences)
    owners = assign_ranks(lengths, np.arange(25), 3, packs_per_rank=None, tokens_per_rank=1 << 20, forest=forest)
    assert np.bincount(owners, tails).max() <= 650


@pytest.mark.slow
def test_the_openchat_lengths_take_37_steps_with_busy_ranks():
    lengths = np.array(json.loads(Path(real_data("openchat_lengths.json")).read_text()))
    assert len(plan_of(lengths, 8, 32768)[1]) == 37
    loads = np.array(
        [
            np.bincount(
                assign_ranks(lengths[own], packs, 8, packs_per_rank=1, tokens_per_rank=2048), DEFAULT_COST(lengths[own])
            )
            for own, packs in epoch_of(plan_of(lengths, 8, 2048), 0)[:-1]
        ]
    )
    assert loads.mean() / loads.max(axis=1).mean() > 0.96


GOLDEN_LENGTHS = np.arange(200) ** 2 % 53 + 1


def grouped_plan(pack_tokens):
    lengths = GOLDEN_LENGTHS + 48
    tokens = np.repeat(np.arange(200) % 31, lengths)
    records = np.rec.fromarrays([np.cumsum(lengths) - lengths, lengths], names=["offset", "length"])
    source = group_source(tokens, records, lengths, pack_tokens or 4, counts_tokens=bool(pack_tokens))
    groups = GroupedPasses([source], [1], 0, counts_tokens=bool(pack_tokens))
    return in_steps(EpochShuffle(groups, seed=3, shuffle=True, pack_tokens=pack_tokens), 4)


@pytest.mark.parametrize(
    ("plan", "golden"),
    [
        (lambda: plan_of(GOLDEN_LENGTHS, 4), "fcdc842e1be44005"),
        (lambda: plan_of(GOLDEN_LENGTHS, 4, 64), "1320685aa732892f"),
        (lambda: plan_of(GOLDEN_LENGTHS, 4, 64, shuffle=False), "43d28e873f5ce723"),
        (lambda: plan_of(GOLDEN_LENGTHS, 4, 64, passes=1.37), "6781c8710ab3fa4f"),
        (lambda: grouped_plan(None), "a2af7a53de94977a"),
        (lambda: grouped_plan(256), "7571f584fd957203"),
    ],
)
def test_the_order_of_version_1_never_changes(plan, golden):
    """Checkpoints depend on these. A new order needs a new version, beside this one."""
    order = [[sequences.tolist() for sequences, _ in epoch_of(plan(), epoch)] for epoch in (0, 1, 7)]
    assert hashlib.sha256(json.dumps(order).encode()).hexdigest()[:16] == golden
