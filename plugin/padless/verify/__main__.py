"""Test every attention kernel on this machine's device, and time training steps. Exits with 1 on a mismatch."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from padless.util.labels import IGNORED
from padless.verify.kernels import check_kernels
from padless.verify.table import as_table
from padless.verify.training import Example, time_training

# The shape of SmolLM2-360M on a GPU, and a sliver of it on CPU.
_SHAPES = {
    "cuda": {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49152},
    "cpu": {"hidden_size": 240, "intermediate_size": 640, "num_hidden_layers": 2, "vocab_size": 4096},
}
_MEDIAN_LENGTH = {"cuda": 400, "cpu": 80}
_SPREAD, _LONGEST_OVER_MEDIAN = 0.8, 8  # Of a log-normal distribution, as the lengths of chats have.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m padless.verify", description=__doc__)
    parser.add_argument("--model", help="a config.json, its folder, or a name on the hub. No weights are read")
    parser.add_argument("--lengths", nargs="+", metavar="N", help="lengths in tokens, or a file that lists them")
    parser.add_argument("--prefix", type=int, metavar="N", help="tokens that all sequences begin with")
    parser.add_argument("--batch-size", type=int, default=8, metavar="N", help="sequences in a step")
    parser.add_argument("--steps", type=int, metavar="N", help="timed, for each way")
    parser.add_argument("--device", choices=_SHAPES, default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def _config(name: str | None, device: str) -> Any:
    if name is None:
        heads = {"num_attention_heads": 15, "num_key_value_heads": 5, "tie_word_embeddings": True}
        return transformers.LlamaConfig(**_SHAPES[device], **heads, max_position_embeddings=8192)
    return transformers.AutoConfig.from_pretrained(name)


def _lengths(given: list[str] | None, count: int, device: str, random: np.random.Generator) -> np.ndarray:
    if given is None:
        median = _MEDIAN_LENGTH[device]
        return random.lognormal(np.log(median), _SPREAD, count).clip(8, median * _LONGEST_OVER_MEDIAN).astype(np.int64)
    text = Path(given[0]).read_text("utf-8-sig") if len(given) == 1 and Path(given[0]).is_file() else " ".join(given)
    words = re.findall(r"[^\s,;\[\]]+", text)
    if wrong := [word for word in words or [""] if not word.isdecimal() or int(word) < 2]:
        raise ValueError(f"--lengths takes whole numbers from 2, or a file of them, and not {wrong[0]!r}")
    return np.resize(random.permutation(list(map(int, words))), count)


def _example(length: int, prefix: np.ndarray, vocabulary: int, random: np.random.Generator) -> Example:
    """The second half is trained."""
    tokens = np.concatenate([prefix, random.integers(vocabulary, size=length)])[:length]
    return tokens, np.where(np.arange(length) >= max(1, length // 2), tokens, IGNORED)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    steps = (20 if options.device == "cuda" else 4) if options.steps is None else options.steps
    if min(steps, options.batch_size) < 1 or (options.prefix or 0) < 0:
        parser.error("--steps and --batch-size count from 1, and --prefix from 0")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    device, random = torch.device(options.device), np.random.default_rng(0)
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    try:
        config = _config(options.model, options.device)
        lengths = _lengths(options.lengths, steps * options.batch_size, options.device, random)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config).float().eval()  # Without dropout.
    except (OSError, ValueError) as error:
        parser.error(str(error).splitlines()[0])
    vocabulary = config.get_text_config().vocab_size
    prefix = random.integers(
        vocabulary, size=int(np.median(lengths)) // 2 if options.prefix is None else options.prefix
    )
    batches = [[_example(n, prefix, vocabulary, random) for n in own] for own in lengths.reshape(steps, -1).tolist()]

    where = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    weights = sum(each.numel() for each in model.parameters()) / 1e6
    print(f"{where}; torch {torch.__version__}; transformers {transformers.__version__}")
    print(f"A random {config.model_type} of {weights:,.0f}M weights; {steps} steps of {options.batch_size} sequences")
    print(
        f"Lengths: median {np.median(lengths):.0f}, longest {lengths.max()}; common prefix {len(prefix)}\n", flush=True
    )
    lines = [*check_kernels(device), *time_training(model, batches, device)]
    print(as_table(lines))
    print(
        "\nErrors are relative: a kernel's to fp32 attention on each sequence alone, a step's to the padded gradient."
    )
    print("Memory is what a step takes beyond the weights and the optimizer.")
    failed = sum(line.has_failed for line in lines)
    print(f"\n{failed} of these FAILED." if failed else "\nEverything matches.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
