"""`padless plan` fails where the run would, and its figures are those of the batches."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from transformers import LlamaConfig

import padless
from helpers import EOS, ask, command, pairs, run_config, save_yaml, sequences, words, write_mds, write_rows
from padless.__main__ import main
from runs import train
from tiny_models import with_reference

pytestmark = pytest.mark.quick

LIMIT = 24
TEMPLATE = "{% for m in messages %}{{ m.content }} {{ '</s> ' if m.role == 'assistant' }}{% endfor %}"
GENERATION = "callbacks.padless_generation_eval"


def prompted():
    return [{"prompt": words([7] * 9 + [10 + row]), "response": words([5] * (1 + row * 7 % 17))} for row in range(37)]


def preferences():
    return [{"prompt": row["prompt"], "chosen": row["response"], "rejected": words([6] * 11)} for row in prompted()]


def groups():
    return [
        {"prompt": row["prompt"], "completions": [row["response"], "6 6", "8"][: 1 + n % 3]}
        for n, row in enumerate(prompted())
    ]


def chats():
    turns = [[{"role": "user", "content": str(10 + row)}, {"role": "assistant", "content": "5 6"}] for row in range(37)]
    return [{"messages": turn * (1 + row % 3)} for row, turn in enumerate(turns)]


def documents():
    return [{"text": words([10 + row] + [5] * (row * 13 % 40))} for row in range(37)]


def concatenated():
    rows = [{"tokens": np.int64([10 + row, 5, 5, EOS] * 6).tobytes()} for row in range(37)]
    return {"local": write_mds("mds", rows, {"tokens": "bytes"}, size_limit=2000), "eos_token_id": EOS}


def in_file(rows, **keys):
    return lambda: {"path": write_rows("a.jsonl", rows()), **keys}


def in_stream(rows, columns, **keys):
    return lambda: {"local": write_mds("mds", rows(), dict.fromkeys(columns, "str"), size_limit=900), **keys}


def mixed():
    return {
        "sources": [{"name": name, **in_file(prompted)(), "weight": weight} for name, weight in (("a", 1), ("b", 2))]
    }


LOADERS = {
    "prompts": ("finetuning", in_file(prompted)),
    "packed prompts": ("finetuning", in_file(prompted, packing=True)),
    "lazy prompts": ("finetuning", in_file(prompted, lazy=True)),
    "streamed prompts": ("finetuning", in_stream(prompted, ["prompt", "response"])),
    "a mix": ("finetuning", mixed),
    "chats": ("finetuning", in_file(chats, chat_template=TEMPLATE, target_responses="each")),
    "pairs": ("preference", in_file(preferences)),
    "packed pairs": ("preference", in_file(preferences, packing=True)),
    "lazy pairs": ("preference", in_file(preferences, lazy=True)),
    "groups": ("groups", in_file(groups)),
    "documents": ("text", in_file(documents)),
    "packed stream": ("text", in_stream(documents, ["text"], packing=True)),
    "concatenated": ("text", concatenated),
}


def config_of(tiny, kind, dataset, **keys):
    config = run_config(tiny, {"max_seq_len": LIMIT, "shuffle": True, **dataset}, loader_name=f"padless_{kind}", **keys)
    config["model"].update({"preference": {"name": "padless_dpo"}, "groups": {"objective": "math:fsum"}}.get(kind, {}))
    return config


@pytest.mark.parametrize("name", LOADERS)
def test_each_figure_is_a_count_of_the_batches(numbers, tiny, name):
    kind, make = LOADERS[name]
    config = config_of(tiny, kind, make())
    plan, dataset = ask("plan", save_yaml(config)), config["train_loader"]["dataset"]
    net = with_reference("llama")[0].eval()
    model = padless.FlatModel(net, objective=lambda scores: scores.logprobs.sum())
    steps = padless.Steps(kind, numbers, dataset, global_batch_size=4, microbatch_size=2, seed=5, model=model)
    counts = Counter()
    for step in steps:
        stock_rows = []
        for batch in step:
            metadata, lengths = batch["padless"], list(map(len, sequences(batch)))
            counts.update(samples=sum(metadata.is_first), sequences=len(lengths), sequence_tokens=sum(lengths))
            counts.update(fed=sum(metadata.distinct_tokens), trained=sum(metadata.targets))
            counts["computed_tokens"] += model(batch).computed_tokens
            rows = zip(lengths, sequences(batch), strict=True)
            stock_rows += [length for length, tokens in rows if kind != "text" or tokens[0] > 5]
        counts.update(steps=1, default=sum(LIMIT - length for length in stock_rows))
        counts["pad_to_longest"] += sum(max(stock_rows) - length for length in stock_rows)
    assert {key: plan[key] for key in ("steps", "samples", "sequences", "sequence_tokens", "computed_tokens")} == {
        key: counts[key] for key in ("steps", "samples", "sequences", "sequence_tokens", "computed_tokens")
    }
    assert (plan["run"]["samples"], plan["run"]["tokens"]) == (counts["samples"], counts["fed"])
    assert (plan["tokens"]["trained"], plan["tokens"]["context"]) == (
        counts["trained"],
        counts["fed"] - counts["trained"],
    )
    assert 0 < plan["fill"] <= 1
    text = command("plan", "run.yaml")[1]
    assert ("packs" in text, "Padding" in text) == ("packed" in name, name != "concatenated")
    if name == "concatenated":
        assert plan["stock_padding"] == {"default": 0, "pad_to_longest": 0}
        return
    assert plan["stock_padding"]["default"] == counts["default"]
    if "packed" in name:
        assert -(-plan["packs"] // 4) == counts["steps"]
        assert kind == "preference" or plan["fill"] == counts["fed"] / (plan["packs"] * LIMIT)
    elif kind != "text":
        assert plan["stock_padding"]["pad_to_longest"] == counts["pad_to_longest"]


def test_the_text_tells_the_data_from_an_epoch_and_a_holdout_from_its_file(tiny):
    dataset = {"path": write_rows("a.jsonl", prompted()), "max_seq_len": LIMIT, "holdout": 0.3}
    config = config_of(tiny, "finetuning", dataset)
    config["eval_loader"] = config["train_loader"]
    plan = ask("plan", save_yaml(config), "--loader", "eval")
    text, held_out = command("plan", "run.yaml", "--loader", "eval")[1], plan["samples"]
    assert 0 < plan["truncated_rows"] < held_out < 37
    assert f"{plan['truncated_rows']} of {held_out} rows w" in text
    assert f"{held_out} sequences from {held_out} rows; `holdout` gives the other side {37 - held_out} rows" in text
    sources = [{"name": "a", "path": "a.jsonl", "repeat": 2}]
    text = command("plan", save_yaml(config_of(tiny, "finetuning", {"sources": sources})))[1]
    assert "Data        37 sequences from 37 rows\nAn epoch    74 sequences, drawn as the mix says\n" in text


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_large_lazy_corpus_is_estimated_from_a_sample_unless_asked(tiny, is_streamed):
    rows = [{"text": words([5] * (3 + row % 7 + row // 300))} for row in range(9000)]  # Later rows are longer.
    dataset = {"path": write_rows("a.jsonl", rows), "lazy": True}
    if is_streamed:
        halves = {"a": rows[:4500], "b": rows[4500:]}
        dataset = {"streams": {name: {"local": write_mds(name, own, {"text": "str"})} for name, own in halves.items()}}
    config = config_of(tiny, "text", dataset, max_duration="300000tok", global_train_batch_size=100)
    config["scheduler"]["t_warmup"] = "0tok"
    estimate = ask("plan", save_yaml(config))
    assert "These figures are estimated from" in command("plan", "run.yaml")[1]
    assert not Path("cache/stores").exists()
    exact = ask("plan", "run.yaml", "--exact")
    assert (estimate["is_estimate"], exact["is_estimate"]) == (True, False)
    for key in ("steps", "rows", "samples", "tokens", "computed_tokens"):
        assert estimate[key] == pytest.approx(exact[key], rel=0.03)


@pytest.mark.parametrize("program", [pytest.param(None, marks=pytest.mark.slow), main], ids=["foundry", "core"])
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("train_loader.collator=flat", "no collator named `flat`"),
        ("train_loader.collator=text_data", "Foundry's registry of collators is not read"),
        ("train_loader.token_counter=math:sqrt", "fails on the first batch"),
        (f"{GENERATION}.dataset.path=a.jsonl {GENERATION}.metrics=[bleu]", "no metric named `bleu`"),
        (f"{GENERATION}.dataset.path=a.jsonl {GENERATION}.dataset.reference_field=gold", "`gold`"),
        (f"{GENERATION}.dataset.path=a.jsonl {GENERATION}.interval=often", "interval"),
        ("eval_loader={name:padless_finetuning,dataset:{path:b.jsonl,max_seq_len:9}}", "No file matches b.jsonl"),
        ("train_loader.dataset.weight_field=score", "no row has `score`"),
        ("model.name=padless_dpo", "does not suit"),
        ("model.objective=mine:loss", "Cannot import the objective"),
        ("model.pretraned=true", "Did you mean `pretrained`"),
        ("model.pretrained_model_name_or_path=./nowhere", "Cannot load the model"),
        ("optimizer.name=adam", "adam"),
        ("optimizer.momentum=0.9", "momentum"),
        ("scheduler.t_warmup=100tok", "must be in the unit"),
        ("callbacks.speed_monitr={}", "Did you mean `speed_monitor`"),
        ("callbacks.padless_monitor.keep_loss=true", "Did you mean `keep_losses`"),
        ("max_duraton=1ep", "Did you mean `max_duration`"),
        ("precision=bf16", "`precision` cannot be"),
        ("save_interval=often", "`save_interval` cannot be"),
        ("optimizer.lr=fast", "In `optimizer`"),
        ("device_train_microbatch_size=0", "above 0"),
        ("autoresume=true", "needs a `save_folder`"),
        ("model.config_overrides.num_layers=1", "not in the model's config"),
        ("model.peft_config.target_module=[q_proj]", "Did you mean `target_modules`"),
        ("model.pretrained_model_name_or_path=.", "no config.json"),
        ("scheduler=cosine", "`scheduler` must be a mapping"),
        (f"{GENERATION}.dataset.path=a.jsonl {GENERATION}.metrics=[math:pi]", "must be a function"),
        ("load_path=nowhere.pt", "no checkpoint at nowhere.pt"),
    ],
)
def test_it_fails_where_the_run_would(tiny, overrides, cause, program):
    path = save_yaml(run_config(tiny, {"path": write_rows("a.jsonl", pairs(4))}, max_seq_len=128))
    arguments = [override.replace(":", ": ") if "{n" in override else override for override in overrides.split()]
    status, _, errors = command("plan", path, "train_loader.dataset.max_seq_len=128", *arguments, main=program)
    assert status == 1
    assert cause in errors


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"cache_limit": "500 gigs"}, "`cache_limit` cannot be"),
        ({"cache_limit": "1kb"}, "four shards"),
        ({"streams": {name: {"remote": "mds", "local": "same"} for name in "ab"}, "remote": None}, "Give each its own"),
    ],
)
def test_it_fails_where_streaming_would(tiny, keys, cause):
    remote = write_mds("mds", prompted(), {"prompt": "str", "response": "str"}, size_limit=900)
    assert cause in command("plan", save_yaml(run_config(tiny, {"remote": remote, **keys})))[2]


@pytest.mark.parametrize("stages", [[], [{"at": "1ep", "weights": {"a": 1, "b": 3}}]])
def test_a_stages_passes_are_of_the_rows_that_are_fed(tiny, stages):
    sources = [{"name": name, "path": write_rows(f"{name}.jsonl", pairs(30, seed=ord(name)))} for name in "ab"]
    config = run_config(tiny, {"sources": sources, "stages": stages}, max_duration="4ep", train_subset_num_batches=5)
    plan, passes = ask("plan", save_yaml(config)), Counter()
    for stage in plan["stages"]:
        passes.update({source["name"]: source["repeats"] for source in stage["sources"]})
    fed = Counter(entry["source"] for step in range(1, 21) for entry in ask("show", "run.yaml", "--step", step))
    assert [30 * passes[name] for name in "ab"] == pytest.approx([fed[name] for name in "ab"])


@pytest.mark.slow
def test_it_fails_where_the_resume_would(tiny):
    config = run_config(tiny, {"path": write_rows("a.jsonl", pairs(8))}, save_folder="saved", autoresume=True)
    train({**config, "run_name": "run"})
    assert command("plan", save_yaml(config))[0] == 0
    assert "shuffle: was false, is true" in command("plan", "run.yaml", "train_loader.dataset.shuffle=true")[2]


def test_ranks_are_balanced_by_the_models_own_cost_and_idle_ones_get_advice(numbers, tiny):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    LlamaConfig(vocab_size=128256, **sizes).save_pretrained("llama-8b")
    rows = [{"text": words([5 + row] * (length - 1))} for row, length in enumerate((16000, 8000, 8000))]
    dataset = {"path": write_rows("a.jsonl", rows), "max_seq_len": 16384}
    path = save_yaml(run_config(tiny, dataset, loader_name="padless_text"))
    large = ask("plan", path, "--world-size", 2, "model.pretrained_model_name_or_path=llama-8b")
    slower, faster = 16000 * (1 + 16000 / 57000), 16000 * (1 + 8000 / 57000)
    assert large["rank_balance"] == pytest.approx((slower + faster) / 2 / slower, abs=0.002)
    assert large["warnings"] == []
    (advice,) = ask("plan", path, "--world-size", 2)["warnings"]
    assert "Ranks would wait for the slowest for 24% of a step" in advice
    assert "`packing: true`" in advice


def test_a_loader_takes_the_cost_of_the_model_that_it_feeds(numbers):
    rows = [{"text": words([5] * (length - 1))} for length in (1000, 600, 600, 100)]
    dataset = {"path": write_rows("a.jsonl", rows), "max_seq_len": 1024}

    def first_rank(**keys):
        (step,) = padless.Steps("text", numbers, dataset, global_batch_size=4, rank=0, world_size=2, **keys)
        return [len(tokens) for batch in step for tokens in sequences(batch)]

    assert first_rank() == [1000, 100]
    assert first_rank(model=padless.FlatModel(with_reference("llama")[0])) == [1000]  # Attention is most of its work.
