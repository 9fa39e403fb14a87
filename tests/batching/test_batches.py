"""What a batch holds, how it is counted, and how it is split."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from transformers import AutoTokenizer, DataCollatorWithFlattening

from helpers import EOS, loader, make_number_tokenizer, on_ranks, one_epoch, pairs, sequences, steps, words, write_rows
from padless import PadlessError

pytestmark = pytest.mark.quick

TWO = [{"prompt": "5", "response": "6"}, {"input_ids": [5, 2], "labels": [-100, 2]}]


def counts(spec, batch):
    return [spec.get_num_tokens_in_batch(batch, kind) for kind in ("total", "loss_generating")]


def test_a_flat_batch_follows_the_convention_of_transformers(numbers):
    rows = [{"input_ids": ids, "labels": ids} for ids in ([1, 2, 3], [4, 5])]
    spec = loader(numbers, {"path": write_rows("a.jsonl", rows)})
    (batch,) = spec.dataloader
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5]]
    assert batch["labels"].tolist() == [[-100, 2, 3, -100, 5]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 3, 5]
    assert (batch["cu_seq_lens_q"].dtype, batch["max_length_q"], batch["max_length_k"]) == (torch.int32, 3, 3)
    assert "attention_mask" not in batch
    found = [*counts(spec, batch), spec.get_num_samples_in_batch(batch), batch["max_length_q"]]
    assert found == [5, 3, 2, 3]
    assert {type(each) for each in found} == {int}


@pytest.mark.parametrize(("collator", "side"), [("padding_free", "right"), ("padded", "right"), ("padded", "left")])
def test_when_pad_is_eos_real_tokens_are_counted_and_eos_is_trained(collator, side):
    tokenizer = make_number_tokenizer()
    tokenizer.padding_side = side
    spec = loader(tokenizer, {"path": write_rows("a.jsonl", TWO)}, collator=collator)
    (batch,) = spec.dataloader
    assert sequences(batch) == [[5, 6, EOS], [5, EOS]]
    assert sequences(batch, "labels") == [[-100, 6, EOS], [-100, EOS]]
    assert sequences(batch, "position_ids") == [[0, 1, 2], [0, 1]]
    assert counts(spec, batch) == [5, 3]
    if collator == "padded":
        assert batch["attention_mask"][1].tolist() == ([1, 1, 0] if side == "right" else [0, 1, 1])


def test_the_counter_all_counts_padding_but_does_not_weigh_the_loss_by_it(numbers):
    spec = loader(numbers, {"path": write_rows("a.jsonl", TWO)}, collator="padded", token_counter="all")
    assert counts(spec, next(iter(spec.dataloader))) == [6, 3]


@pytest.mark.parametrize("collator", ["padding_free", "padded"])
def test_a_tokenizer_without_a_pad_token_works_and_is_left_unchanged(collator):
    gpt2 = AutoTokenizer.from_pretrained("gpt2")
    before = pickle.dumps(gpt2)
    rows = [{"prompt": "Hello", "response": " there"}, {"prompt": "A b c", "response": " d"}]
    found = one_epoch(loader(gpt2, {"path": write_rows("a.jsonl", rows)}, collator=collator))
    assert gpt2.batch_decode(found) == ["Hello there<|endoftext|>", "A b c d<|endoftext|>"]
    assert gpt2.pad_token is None
    assert pickle.dumps(gpt2) == before


def test_an_id_beyond_16_bits_comes_back_unchanged():
    tokenizer = make_number_tokenizer(1 << 16)
    tokenizer.add_tokens(["<new>"])
    rows = [{"prompt": "65535", "response": "<new>"}]
    assert one_epoch(loader(tokenizer, {"path": write_rows("a.jsonl", rows)})) == [[65535, 65536, EOS]]


@pytest.mark.parametrize("packing", [False, True])
def test_steps_do_not_depend_on_ranks_or_workers_and_each_epoch_has_every_example_once(numbers, packing):
    rows = sorted(pairs(83), key=lambda row: len(row["prompt"] + row["response"]))
    dataset = {"path": write_rows("a.jsonl", rows), "shuffle": True, "packing": packing}
    runs = [on_ranks(ranks, numbers, dataset, num_workers=workers) for ranks, workers in ((1, 0), (2, 2), (4, 0))]
    first, second = ([steps(specs) for specs in runs] for _ in range(2))
    for epoch in (first, second):
        assert epoch[0] == epoch[1] == epoch[2]
        assert sorted(tokens[0] for step in epoch[0] for tokens in step) == list(range(10, 93))
        assert len(epoch[0]) == len(runs[0][0].dataloader)
    assert first[0] != second[0]


def test_without_shuffle_steps_follow_the_file_and_drop_last_drops_the_rest(numbers):
    dataset = {"path": write_rows("a.jsonl", pairs(10))}
    assert [each[0] for each in one_epoch(loader(numbers, dataset))] == list(range(10, 20))
    assert [each[0] for each in one_epoch(loader(numbers, dataset, drop_last=True))] == list(range(10, 18))
    with pytest.raises(PadlessError, match="leaves nothing to train on"):
        loader(numbers, dataset, 16, drop_last=True)


def test_shuffle_seed_comes_before_the_seed_of_the_run(numbers):
    def order(seed, **keys):
        return one_epoch(
            loader(numbers, {"path": write_rows("a.jsonl", pairs(20)), "shuffle": True, **keys}, seed=seed)
        )

    assert order(1) != order(2) == order(1, shuffle_seed=2)


@pytest.mark.parametrize("collator", ["padding_free", "padded"])
@pytest.mark.parametrize("rows", [1, 2])
def test_ranks_without_a_row_get_weightless_filler(numbers, rows, collator):
    specs = on_ranks(4, numbers, {"path": write_rows("a.jsonl", pairs(rows))}, 8, collator=collator)
    batches = [batch for spec in specs for batch in spec.dataloader]
    assert [specs[0].get_num_samples_in_batch(batch) for batch in batches] == [1] * rows + [0] * (4 - rows)
    assert counts(specs[0], batches[-1]) == [0, 0]
    assert (batches[-1]["labels"] == -100).all()


def test_three_packs_on_two_ranks_take_two_steps(numbers):
    rows = [{"prompt": words([first] * 60), "response": "5"} for first in (10, 11, 12)]
    found = steps(on_ranks(2, numbers, {"path": write_rows("a.jsonl", rows), "packing": True}, 2))
    assert list(map(len, found)) == [2, 1]
    assert sorted(tokens[0] for step in found for tokens in step) == [10, 11, 12]


@pytest.mark.parametrize("keys", [{"collator": "padded"}, {"packing": True}, {}])
def test_every_rank_splits_into_as_many_microbatches_within_the_budget(numbers, keys):
    dataset = {"path": write_rows("a.jsonl", pairs(61, 30)), "packing": keys.get("packing", False)}
    specs = on_ranks(3, numbers, dataset, 12, collator=keys.get("collator"))
    for batches in zip(*(spec.dataloader for spec in specs), strict=True):
        untouched = copy.deepcopy(batches)
        for size in (4, 2, 1):  # As `auto` tries them, on the same batch.
            parts = [spec.split_batch(batch, size) for spec, batch in zip(specs, batches, strict=True)]
            assert len(set(map(len, parts))) == 1
            for batch, own in zip(untouched, parts, strict=True):
                for key in ("input_ids", "labels", "position_ids"):
                    assert [each for part in own for each in sequences(part, key)] == sequences(batch, key)
                assert all(part["input_ids"].numel() <= size * 64 for part in own)
                assert [sum(each) for each in zip(*(counts(specs[0], p) for p in own), strict=True)] == counts(
                    specs[0], batch
                )
    assert specs[0].dataloader.batch_size == 4


def test_replicas_get_the_same_batches(numbers):
    specs = on_ranks(4, numbers, {"path": write_rows("a.jsonl", pairs(8)), "replication": 2}, 8)
    a, b, c, d = map(one_epoch, specs)
    assert a == b != c == d
    assert len(a + c) == 8


def test_dealing_and_splitting_keep_common_prefixes_together(numbers):
    rows = [{"prompt": words([100 + row % 4] * 40 + [10 + row]), "response": "5"} for row in range(16)]
    for spec in on_ranks(2, numbers, {"path": write_rows("a.jsonl", rows)}, 16):
        (batch,) = spec.dataloader
        assert len(sequences(batch)) == 8
        assert [len({tokens[0] for tokens in sequences(part)}) for part in spec.split_batch(batch, 4)] == [1, 1]


@pytest.mark.parametrize("packing", [False, True])
def test_group_by_prefix_puts_a_context_in_one_step_and_keeps_the_guarantees(numbers, packing):
    rows = [{"prompt": words([100 + row % 12] * 50 + [10 + row]), "response": "5"} for row in range(48)]
    dataset = {"path": write_rows("a.jsonl", rows), "shuffle": True, "group_by_prefix": True, "packing": packing}
    runs = [on_ranks(ranks, numbers, {**dataset, "max_seq_len": 220}, 2 if packing else 8) for ranks in (1, 2)]
    first, second = ([steps(specs) for specs in runs] for _ in range(2))
    assert first[0] == first[1] != second[0] == second[1]
    assert sorted(tokens[50] for step in first[0] for tokens in step) == list(range(10, 58))
    assert [len({tokens[0] for tokens in step}) for step in first[0]] == [2] * 6


def flattening(tokenizer):
    return DataCollatorWithFlattening()


def twice(batch):
    return 2 * batch["input_ids"].numel()


def test_another_package_adds_a_collator_and_a_counter(numbers, tmp_path, monkeypatch):
    info = tmp_path / "other-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[padless_collators]\nflattening = {__name__}:flattening\n[padless_token_counters]\ntwice = {__name__}:twice\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    dataset = {"path": write_rows("a.jsonl", TWO)}
    spec = loader(numbers, dataset, collator="flattening", token_counter="twice")
    (batch,) = spec.dataloader
    assert (sequences(batch), counts(spec, batch)) == ([[5, 6, EOS], [5, EOS]], [10, 3])
    with pytest.raises(PadlessError, match="Did you mean `flattening`"):
        loader(numbers, dataset, collator="flatening")


@pytest.mark.parametrize("packing", [False, True])
def test_group_by_prefix_works_in_a_mix_with_a_fraction_of_a_pass(numbers, packing):
    def source(name, first, repeat):
        contexts = [context for context in range(12) for _ in range(1 + context % 3)]
        rows = [
            {"prompt": words([first + each] * 50 + [10 + row]), "response": "5"} for row, each in enumerate(contexts)
        ]
        return {"name": name, "path": write_rows(f"{name}.jsonl", rows), "repeat": repeat}

    dataset = {"sources": [source("a", 100, 1), source("b", 200, 0.5)], "group_by_prefix": True, "shuffle": True}
    specs, seen = on_ranks(2, numbers, {**dataset, "packing": packing, "max_seq_len": 160}, 4), set()
    for _ in range(2):
        found = [(tokens[0], tokens[50]) for step in steps(specs) for tokens in step]
        assert len(found) == len(set(found))
        assert sum(context < 200 for context, _ in found) == 24
        contexts = Counter(context for context, _ in found)
        # Without packing, a group may straddle two epochs, as it may two steps.
        assert sum(count != 1 + context % 100 % 3 for context, count in contexts.items()) <= (not packing)
        seen |= set(found)
    assert len(seen) == 48
