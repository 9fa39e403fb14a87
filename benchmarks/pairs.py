"""DPO against TRL's, on the same tokens and at a real learning rate, so that the losses must agree as both learn."""

from argparse import Namespace
from collections.abc import Iterator

import padless
from benchmarks.duel import duel, foundry, memory_ratio, speed_up, trl
from benchmarks.results import Result
from benchmarks.sets import save
from padless.util.labels import IGNORED

PAIRS, _LEARNING_RATE = 4, 1e-6
LONGEST = 512  # TRL's padded batch of longer pairs does not fit in 23 GB.


def tokenised_pairs(options: Namespace, steps: int) -> list[dict[str, list[int]]]:
    """Return the pairs of so many steps, and of no other, since a reference pass over all of them may be timed."""
    dataset = {"path": options.data_dir / "oasst_pairs.jsonl", "max_seq_len": LONGEST, "overlong": "drop"}
    rows = []
    for batch in padless.build_preference_loader(options.tokenizer, 1, {**dataset, "shuffle": True}).dataloader:
        lengths = batch["cu_seq_lens_q"].diff().tolist()
        chosen, rejected = (each[each != IGNORED].tolist() for each in batch["labels"][0].split(lengths))
        start = int((batch["labels"][0] != IGNORED).nonzero()[0])
        rows.append({"prompt": batch["input_ids"][0, :start].tolist(), "chosen": chosen, "rejected": rejected})
    return rows[: PAIRS * steps]


def pairs(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    path = save(tokenised_pairs(options, options.steps + 1), options.scratch / "pairs.jsonl")
    keys = {"global_train_batch_size": PAIRS, "device_train_microbatch_size": PAIRS}
    optimizer = {"name": "decoupled_adamw", "lr": _LEARNING_RATE, "betas": [0.9, 0.999], "weight_decay": 0.0}
    ours = foundry(
        options, {"path": path}, {"name": "padless_dpo"}, loader="padless_preference", optimizer=optimizer, **keys
    )
    theirs = trl(options, path, batch_size=PAIRS, learning_rate=_LEARNING_RATE, is_dpo=True)
    own, other = duel(options, [ours, theirs], [options.steps] * 2)
    counted = (
        [{**step, "seconds": step["seconds"] + step["reference_seconds"] / (options.steps + 1)} for step in steps]
        for steps in (own, other)
    )
    name = f"DPO on OpenAssistant's pairs of up to {LONGEST:,} tokens"
    yield speed_up(f"{name}, with the reference pass", "TRL", *counted)
    yield speed_up(f"{name}, references cached", "TRL", own, other)
    yield memory_ratio("Peak memory, DPO", "TRL", own[-1]["memory"], other[-1]["memory"])
    gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(own, other, strict=True))
    yield Result("Largest difference of a DPO step's loss", "TRL", gap * 1e6, "millionths")
