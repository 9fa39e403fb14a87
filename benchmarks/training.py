"""Training speed and memory, against other trainers and against padless without sharing."""

import importlib.metadata
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import padless
from benchmarks.duel import duel, foundry, memory_ratio, speed_up, stock_foundry, trl
from benchmarks.results import Result
from benchmarks.sets import PairSet, few_shot_rows, save
from padless.util.labels import IGNORED

_TO_LONGEST, _PADDING_FREE = "Foundry, `pad_to_longest`", "TRL, `padding_free`"
_STEPS_AGAINST_DEFAULT_PADDING = 3
FEW_SHOT_MEASURE = "32 GSM8K rows behind 12 shots"
FEW_SHOT_LIMIT = {"max_seq_len": 4096}
FEW_SHOT_SIZES = {"global_train_batch_size": 32, "device_train_microbatch_size": 1}
QWEN3 = importlib.metadata.distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")


def _rows_that_fit(options: Namespace, data: PairSet) -> list[dict[str, str]]:
    """Contenders truncate in different ways."""
    rows = data.rows()
    tokens = options.tokenizer([row["prompt"] + row["response"] for row in rows], verbose=False)["input_ids"]
    return [row for row, ids in zip(rows, tokens, strict=True) if len(ids) < options.max_seq_len - 2]


def first_rows_file(options: Namespace) -> str:
    """Write enough rows of the first data set for the timed steps, and return the file's path."""
    rows = _rows_that_fit(options, options.sets[0])[: options.batch_size * (options.steps + 3)]
    return save(rows, options.scratch / "first.jsonl")


def few_shot_file(options: Namespace) -> str:
    """Write enough GSM8K rows behind 12 shots for the timed steps, and return the file's path."""
    return save(few_shot_rows(options.data_dir, 12, 32 * (options.steps + 3)), options.scratch / "shots.jsonl")


def against_foundry(options: Namespace) -> Iterator[Result]:
    name, path = options.sets[0].name, first_rows_file(options)
    ours = foundry(options, {"path": path}, {})
    padded = stock_foundry(options, path, {}, device_train_microbatch_size=1, sampled=True)
    yield speed_up(
        name, "Foundry, default padding", *duel(options, [ours, padded], [_STEPS_AGAINST_DEFAULT_PADDING] * 2)
    )
    our_steps, their_steps = duel(
        options, [ours, stock_foundry(options, path, {"pad_to_longest": True})], [options.steps] * 2
    )
    yield speed_up(name, _TO_LONGEST, our_steps, their_steps)
    yield memory_ratio(f"Peak memory, {name}", _TO_LONGEST, our_steps[-1]["memory"], their_steps[-1]["memory"])


def against_trl(options: Namespace) -> Iterator[Result]:
    path = first_rows_file(options)
    timed_steps = duel(options, [foundry(options, {"path": path}, {}), trl(options, path)], [options.steps] * 2)
    yield speed_up(options.sets[0].name, _PADDING_FREE, *timed_steps)


def _grouped_steps(options: Namespace) -> tuple[str, list[str], str]:
    """The measure, padless's command, and a file with the same steps for the others."""
    data = options.sets[-1]
    rows = _rows_that_fit(options, data)
    dataset = {"path": save(rows, options.scratch / "all.jsonl"), "max_seq_len": options.max_seq_len}
    dataset.update(group_by_prefix=True, shuffle=True, shuffle_seed=17)
    batches = padless.build_finetuning_loader(options.tokenizer, options.batch_size, dataset).dataloader
    in_order = []
    for _, batch in zip(range(options.steps + 3), batches, strict=False):
        lengths = batch["cu_seq_lens_q"].diff().tolist()
        for tokens, labels in zip(*(batch[key][0].split(lengths) for key in ("input_ids", "labels")), strict=True):
            prompt, response = map(
                options.tokenizer.decode, (tokens[labels == IGNORED], labels[labels != IGNORED][:-1])
            )
            in_order.append({"prompt": prompt, "response": response})
    path = save(in_order, options.scratch / "in_order.jsonl")
    return f"{data.name}, `group_by_prefix`", foundry(options, dataset, {}), path


def grouped(options: Namespace) -> Iterator[Result]:
    measure, ours, path = _grouped_steps(options)
    # Long padded rows do not fit in memory. Foundry pads the whole batch, so its padding stays the same.
    stock = stock_foundry(
        options, path, {"pad_to_longest": True}, device_train_microbatch_size=max(1, options.batch_size // 4)
    )
    yield speed_up(measure, _TO_LONGEST, *duel(options, [ours, stock], [options.steps] * 2))


def grouped_against_trl(options: Namespace) -> Iterator[Result]:
    measure, ours, path = _grouped_steps(options)
    yield speed_up(measure, _PADDING_FREE, *duel(options, [ours, trl(options, path)], [options.steps] * 2))


def few_shot(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    path, limit, sizes = few_shot_file(options), FEW_SHOT_LIMIT, FEW_SHOT_SIZES
    stock = stock_foundry(options, path, {**limit, "pad_to_longest": True}, sampled=True, **sizes)
    our_steps, their_steps = duel(
        options, [foundry(options, {"path": path, **limit}, {}, **sizes), stock], [options.steps] * 2
    )
    yield speed_up(FEW_SHOT_MEASURE, _TO_LONGEST, our_steps, their_steps)
    fitting = [
        (a["computed"], b["computed"]) for a, b in zip(our_steps, their_steps, strict=True) if a["computed"] <= 4096
    ]
    if fitting:
        ratio = sum(theirs for _, theirs in fitting) / sum(ours for ours, _ in fitting)
        spread, detail = [theirs / ours for ours, theirs in fitting], f"{len(fitting)} of {len(our_steps)} steps"
        yield Result("Fewer tokens behind 12 shots, where the tree fits 4,096", _TO_LONGEST, ratio, "x", detail, spread)
    # A row that fills `max_seq_len`, with as many labels as a tree of 32 rows may have.
    prompt = "".join(Path(path).read_text().splitlines()[:3])
    full = save([{"prompt": "Read:", "response": prompt}] * 3, options.scratch / "full.jsonl")
    ((alone,),) = duel(
        options, [foundry(options, {"path": full, **limit}, {}, **{**sizes, "global_train_batch_size": 1})], [1]
    )
    peaks = max(step["activations"] for step in our_steps), alone["activations"]
    yield memory_ratio("Activations, 32 GSM8K rows behind 12 shots", "one full row", *peaks)


def each_reply(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    chats = {"path": str(options.data_dir / "tau_airline_openai_tools.jsonl"), "chat_template": str(QWEN3)}
    chats.update(max_seq_len=16384, target_responses="each", shuffle=True)
    # The activations of a row of 16,384 tokens fit in memory for a few layers only.
    shallow = {"config_overrides": {"num_hidden_layers": 3, "max_position_embeddings": 16384}}
    sizes = {"global_train_batch_size": 2, "device_train_microbatch_size": 1}
    both = [foundry(options, chats, {**shallow, "share_prefixes": on}, sampled=not on, **sizes) for on in (True, False)]
    yield speed_up("tau-bench with `each`, 3 layers", "no sharing", *duel(options, both, [options.steps] * 2))
