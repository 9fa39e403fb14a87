"""Run the benchmarks, and write their table and chart."""

import argparse
import dataclasses
import json
import os
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks import (
    chats,
    data_path,
    hybrids,
    losses,
    multiple_choice,
    pairs,
    patching,
    policy,
    release,
    results,
    scale,
    starting,
    training,
    trees,
)
from benchmarks.sets import PairSet, public_sets
from padless.util.disk import write_json

BENCHMARKS = {
    "foundry": training.against_foundry,
    "trl": training.against_trl,
    "release": release.against_release,
    "few-shot": training.few_shot,
    "each": training.each_reply,
    "grouped": training.grouped,
    "grouped-trl": training.grouped_against_trl,
    "pairs": pairs.pairs,
    "patch-grpo": patching.grpo,
    "patch-dpo": patching.dpo,
    "patch-plain": patching.plain,
    "patch-lm-eval": multiple_choice.lm_eval,
    "patch-icl": multiple_choice.icl,
    "hybrid-few-shot": hybrids.few_shot,
    "hybrid-each": hybrids.each_reply,
    "hybrid-release": hybrids.against_release,
    "policy": policy.policy,
    "score-rows": policy.score_rows,
    "trees": trees.trees,
    "chats": chats.chats,
    "losses": losses.losses,
    "prepare": data_path.preparing,
    "loader": data_path.loading,
    "packing": data_path.packing,
    "starting": starting.starting,
    "scale": scale.scale,
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--data", type=Path, help="your own file of prompts and responses")
    parser.add_argument("--prompt", default="{prompt}", help="the prompt template for --data")
    parser.add_argument("--response", default="{response}", help="the response template for --data")
    parser.add_argument("--data-dir", type=Path, default=Path("../shared/data"), help="the public sets")
    parser.add_argument("--sets", nargs="+", dest="set_names", metavar="NAME", help="only these public sets")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--max-seq-len", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=8, help="examples in a step, which is one microbatch")
    parser.add_argument("--steps", type=int, dest="given_steps", metavar="STEPS", help="timed steps of each side")
    parser.add_argument("--precision", default="amp_bf16" if torch.cuda.is_available() else "fp32")
    parser.add_argument("--release", default="e860d4b", help="the commit that `--only release` compares with")
    parser.add_argument(
        "--release-parts", nargs="+", choices=release.PARTS, default=list(release.PARTS), help="what it times"
    )
    parser.add_argument("--trl-python", default="runs/trl/bin/python", help="has TRL, on Foundry's torch")
    parser.add_argument("--core-python", default=".venv-core/bin/python", help="has padless, TRL and lm-eval")
    parser.add_argument("--output", type=Path, default=Path("runs/bench"))
    parser.add_argument("--resume", action="store_true", help="skip the benchmarks whose results --output has")
    options = parser.parse_args()
    options.steps = options.given_steps or (30 if torch.cuda.is_available() else 10)
    if options.data is None and not options.data_dir.is_dir():
        parser.error("name your own data with --data, or the folder of the public sets with --data-dir")
    user_sets = options.data and [PairSet(options.data.stem, options.data, options.prompt, options.response)]
    options.sets, options.tokenizer = (
        user_sets or public_sets(options.data_dir),
        AutoTokenizer.from_pretrained(options.model),
    )
    options.sets = [data for data in options.sets if data.name in (options.set_names or [data.name])]
    return options


def main() -> None:
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.output) as scratch:
        options.scratch = Path(scratch).resolve()
        os.environ.update(PADLESS_CACHE=f"{options.scratch}/cache", HF_DATASETS_CACHE=f"{options.scratch}/datasets")
        for name in options.only:
            if options.resume and (options.output / f"{name}.json").exists():
                continue
            records = []
            for result in BENCHMARKS[name](options):
                print(result.line(), flush=True)
                records.append(dataclasses.asdict(result))
            write_json(options.output / f"{name}.json", records)
    # With --only, the other benchmarks keep the results that the output folder has.
    saved = [path for name in BENCHMARKS if (path := options.output / f"{name}.json").exists()]
    everything = [results.Result(**record) for path in saved for record in json.loads(path.read_text())]
    (options.output / "results.md").write_text(results.table(everything))
    if any(result.fewer_tokens for result in everything):
        results.draw(everything, options.output / "speed.png")
    print(f"\n{results.table(everything)}\nSaved in {options.output}")


if __name__ == "__main__":
    main()
