"""Foundry's own keys and tokens."""

import inspect

import pytest
from llmfoundry.data import dataloader as foundry
from llmfoundry.data import text_data
from llmfoundry.data.finetuning import dataloader as finetuning
from llmfoundry.data.finetuning import tasks
from llmfoundry.utils.config_utils import apply_transforms_to_config
from streaming import Stream, StreamingDataset
from transformers import AutoTokenizer

from helpers import EOS, ROOT, ledger, loader, make_number_tokenizer, one_epoch, pairs, run_config, words, write_rows
from padless import PadlessError
from padless.config import stock
from padless.config.dataset import FinetuningConfig, StreamKeys, TextConfig
from padless.config.evaluation import EvaluationKeys, SetConfig
from padless.config.loader import LoaderKeys, SourceKeys
from padless_foundry.transform import transform


def parameters(*functions):
    found = (each for function in functions for each in inspect.signature(function).parameters.values())
    return {each.name for each in found if each.kind != each.VAR_KEYWORD} - {"self"}


def test_every_stock_key_is_handled():
    handled = {*stock.NO_EFFECT, *stock.REFUSED, "packing_ratio"}
    builders = parameters(finetuning.build_finetuning_dataloader, text_data.build_text_dataloader)
    assert builders - {"tokenizer", "device_batch_size"} <= set(LoaderKeys.model_fields)
    streamed = parameters(StreamingDataset, tasks.StreamingFinetuningDataset, tasks.DatasetConstructor.build_from_hf)
    assert streamed | finetuning._ALLOWED_DATASET_KEYS <= {*FinetuningConfig.model_fields, *handled}
    assert parameters(StreamingDataset, text_data.StreamingTextDataset) <= {*TextConfig.model_fields, *handled}
    assert parameters(Stream) == set(StreamKeys.model_fields)


def test_the_docs_name_every_key():
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    groups = (LoaderKeys, SourceKeys, StreamKeys, FinetuningConfig, TextConfig, EvaluationKeys, SetConfig)
    keys = {*stock.NO_EFFECT, *stock.REFUSED, *(key for group in groups for key in group.model_fields)}
    assert {key for key in keys if f"`{key}`" not in docs} == set()


def unpadded(spec, key):
    return [
        row[mask.bool()].tolist()
        for batch in spec.dataloader
        for row, mask in zip(batch[key], batch["attention_mask"], strict=True)
    ]


def both(tokenizer, dataset, **keys):
    """The stock loader and ours, from the same keys."""
    dataset = {"hf_name": "json", "split": "train", "shuffle": False, "decoder_only_format": True, **dataset}
    common = {
        "dataset": dataset,
        "num_workers": 0,
        "prefetch_factor": None,
        "persistent_workers": False,
        "drop_last": False,
    }
    ours = foundry.build_dataloader({"name": "padless_finetuning", **common, **keys}, tokenizer, 4)
    return foundry.build_dataloader({"name": "finetuning", **common}, tokenizer, 4), ours


TEXTS = [
    {"prompt": "Question: 2+2?\nAnswer:", "response": " 4"},
    {"prompt": "naïve 你好 ", "response": "ends in one<|endoftext|>"},
    {"prompt": "short", "response": " long" * 40},
    {"prompt": "long " * 40, "response": "never reached"},
    {"prompt": "empty", "response": ""},
    {"prompt": "5 6 7", "response": "8 9"},
]


@pytest.mark.parametrize(
    ("name", "target_prompts"), [("gpt2", "none"), ("smollm2", "all"), ("smollm2", "length>=4"), ("adds BOS", "none")]
)
def test_prompts_and_responses_get_the_stock_tokens_and_labels(smollm2, name, target_prompts):
    tokenizer = {"smollm2": smollm2, "adds BOS": make_number_tokenizer(template="<s> $A")}.get(name)
    rows = TEXTS[:4] + TEXTS[5:] if name == "adds BOS" else TEXTS
    kwargs = {"data_files": write_rows("a.jsonl", rows), "cache_dir": "hf"}
    dataset = {"hf_kwargs": kwargs, "max_seq_len": 24, "target_prompts": target_prompts}
    theirs, ours = both(tokenizer or AutoTokenizer.from_pretrained(name), dataset)
    assert one_epoch(ours) == unpadded(theirs, "input_ids")
    assert one_epoch(ours, "labels") == [[-100, *each[1:]] for each in unpadded(theirs, "labels")]


def test_encoder_decoder_batches_are_the_stock_ones_and_both_sides_are_counted():
    kwargs = {"data_files": write_rows("a.jsonl", TEXTS[:4]), "cache_dir": "hf"}
    dataset = {"hf_kwargs": kwargs, "max_seq_len": 24, "decoder_only_format": False}
    theirs, ours = both(AutoTokenizer.from_pretrained("t5-small"), dataset, collator="padded")
    (expected,), (found,) = theirs.dataloader, ours.dataloader
    for key in ("input_ids", "attention_mask", "labels", "decoder_attention_mask"):
        assert found[key].tolist() == expected[key].tolist()
    assert (found["decoder_input_ids"] == expected["decoder_input_ids"])[found["labels"] >= 0].all()
    assert (
        ours.get_num_tokens_in_batch(found)
        == expected["attention_mask"].sum() + expected["decoder_attention_mask"].sum()
    )


@pytest.mark.parametrize(
    "function", ["tatsu-lab/alpaca", "llmfoundry.data.finetuning.tasks:alpaca_preprocessing_function"]
)
def test_foundrys_preprocessing_functions(smollm2, function):
    dataset = {
        "path": write_rows("a.jsonl", [{"text": "Q### Response:A"}]),
        "max_seq_len": 24,
        "preprocessing_fn": function,
    }
    spec = foundry.build_dataloader({"name": "padless_finetuning", "dataset": dataset}, smollm2, 1)
    assert smollm2.decode([each for each in one_epoch(spec, "labels")[0] if each >= 0]) == "A<|im_end|>"


def test_packing_ratio_becomes_packing_with_a_notice_and_pad_to_longest_has_no_effect(numbers, caplog):
    dataset = {"path": write_rows("a.jsonl", pairs(30))}
    translated = one_epoch(loader(numbers, {**dataset, "packing_ratio": "auto", "pad_to_longest": True}))
    assert translated == one_epoch(loader(numbers, {**dataset, "packing": True}))
    assert "`packing_ratio: auto` is read as `packing: true`" in caplog.text


def test_overlong_and_truncate_field_and_what_the_ledger_counts(numbers):
    rows = [{"context": words(range(10, 20)), "answer": "6 7"}, {"context": "5", "answer": "6"}]
    dataset = {
        "path": write_rows("a.jsonl", rows),
        "prompt_template": "{context} 9",
        "response_template": "{answer}",
        "max_seq_len": 7,
    }
    shortened = loader(numbers, {**dataset, "truncate_field": "context"})
    assert one_epoch(shortened)[0][-4:] == [9, 6, 7, EOS]
    assert (one_epoch(shortened)[0][:2], ledger(shortened)["truncated"]) == ([10, 11], 7)
    assert [ledger(loader(numbers, {**dataset, "overlong": each}))["dropped"] for each in ("drop", "truncate")] == [
        14,
        14,
    ]
    with pytest.raises(PadlessError, match="row 1: It has 14 tokens"):
        loader(numbers, {**dataset, "overlong": "error"})
    with pytest.raises(PadlessError, match=r"None of the rows.*prompt alone"):
        loader(numbers, {**dataset, "path": write_rows("b.jsonl", rows[:1])})


@pytest.mark.parametrize(
    ("dataset", "keys", "model", "cause"),
    [
        (
            {"max_seq_length": 9},
            {},
            None,
            "`train_loader.dataset.max_seq_length` is not a known key. Did you mean `max_seq_len`",
        ),
        ({}, {"colator": "padded"}, None, "Did you mean `collator`"),
        ({}, {"token_counter": "nonpadding"}, None, "Did you mean `non_padding`"),
        ({}, {"packing": True}, None, "belongs under `train_loader.dataset`"),
        ({"overlong": "split"}, {}, None, "'truncate', 'drop', 'drop_oldest_turns' or 'error'"),
        ({"packing": True}, {"collator": "padded"}, None, "cannot serve `packing: true`"),
        ({"hf_name": "json"}, {}, None, "`path` and `hf_name` exclude each other"),
        ({"lazy": True, "packing": True}, {}, None, "needs lengths"),
        ({"allow_unsafe_types": True}, {}, None, "never unpickles"),
        ({}, {}, "hf_causal_lm", "padless_causal_lm.*collator: padded"),
        ({}, {}, "mpt_causal_lm", "padless_mpt.*collator: padded"),
        ({}, {"collator": "padded"}, "hf_t5", "decoder_only_format: false"),
        ({"packing_ratio": 2}, {"name": "finetuning"}, None, "packs with a stock loader"),
    ],
)
def test_a_wrong_key_or_pair_fails_before_anything_loads(dataset, keys, model, cause):
    config = run_config("no-such-model", {"path": "no-such-file.jsonl", **dataset})
    config["train_loader"].update(keys)
    config["model"]["name"] = model or "padless_causal_lm"
    with pytest.raises(PadlessError, match=cause):
        apply_transforms_to_config(config, "all")


def test_a_run_that_does_not_name_padless_is_left_alone():
    def stock_config():
        config = run_config("padless_folder", {"hf_name": "padless_data", "packing_ratio": 3}, loader_name="finetuning")
        config["model"]["name"] = "hf_causal_lm"
        return config

    assert transform(stock_config()) == stock_config()
