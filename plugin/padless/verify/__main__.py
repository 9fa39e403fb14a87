"""Test every attention kernel and scan on this machine's device, and time training steps. A mismatch exits with 1."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

from padless.util.labels import IGNORED
from padless.verify.kernels import check_kernels
from padless.verify.scans import check_mixers
from padless.verify.table import as_table
from padless.verify.training import LabelledSequence, time_training

# The default model has the shape of SmolLM2-360M on a GPU, and a sliver of it on CPU.
_SHAPES = {
    "cuda": {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49152},
    "cpu": {"hidden_size": 240, "intermediate_size": 640, "num_hidden_layers": 2, "vocab_size": 4096},
}
_MEDIAN_LENGTH = {"cuda": 400, "cpu": 80}
# The default lengths are log-normal, as those of chats are.
_LENGTH_SIGMA, _LONGEST_OVER_MEDIAN = 0.8, 8
_DEFAULT_STEPS = {"cuda": 20, "cpu": 4}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m padless.verify", description=__doc__)
    parser.add_argument("--model", help="a config.json, its folder, or a name on the hub. No weights are read")
    parser.add_argument("--lengths", nargs="+", metavar="N", help="lengths in tokens, or a file that lists them")
    parser.add_argument("--prefix", type=int, metavar="N", help="tokens that all sequences begin with")
    parser.add_argument("--batch-size", type=int, default=8, metavar="N", help="sequences in a step")
    parser.add_argument("--steps", type=int, metavar="N", help="timed, for each way")
    parser.add_argument("--device", choices=_SHAPES, default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def _parse_options(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> argparse.Namespace:
    options = parser.parse_args(arguments)
    if options.steps is None:
        options.steps = _DEFAULT_STEPS[options.device]
    if min(options.steps, options.batch_size) < 1 or (options.prefix or 0) < 0:
        parser.error("--steps and --batch-size count from 1, and --prefix from 0")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    return options


def _model_config(name: str | None, device_type: str) -> "transformers.PretrainedConfig":
    if name is not None:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return transformers.LlamaConfig(
        **_SHAPES[device_type],
        num_attention_heads=15,
        num_key_value_heads=5,
        tie_word_embeddings=True,
        max_position_embeddings=8192,
    )


def _draw_lengths(argument: list[str] | None, count: int, device_type: str, random: np.random.Generator) -> np.ndarray:
    """Return `count` lengths: those of `--lengths`, shuffled and repeated as needed, or else random ones."""
    if argument is not None:
        return np.resize(random.permutation(_parse_lengths(argument)), count)
    median = _MEDIAN_LENGTH[device_type]
    lengths = random.lognormal(np.log(median), _LENGTH_SIGMA, count)
    return lengths.clip(8, median * _LONGEST_OVER_MEDIAN).astype(np.int64)


def _parse_lengths(argument: list[str]) -> list[int]:
    is_file = len(argument) == 1 and Path(argument[0]).is_file()
    text = Path(argument[0]).read_text("utf-8-sig") if is_file else " ".join(argument)
    words = re.findall(r"[^\s,;\[\]]+", text) or [""]  # An empty list is refused too.
    for word in words:
        if not word.isdecimal() or int(word) < 2:
            raise ValueError(f"--lengths takes whole numbers from 2, or a file of them, and not {word!r}")
    return list(map(int, words))


def _random_sequence(length: int, prefix: np.ndarray, vocab_size: int, random: np.random.Generator) -> LabelledSequence:
    """Make a sequence that begins with the prefix, and whose second half is trained."""
    tokens = np.concatenate([prefix, random.integers(vocab_size, size=length)])[:length]
    is_trained = np.arange(length) >= max(1, length // 2)
    return LabelledSequence(tokens, np.where(is_trained, tokens, IGNORED))


def _print_setup(
    model_type: str, model: torch.nn.Module, lengths: np.ndarray, prefix_length: int, device: torch.device
) -> None:
    """Say what is about to be timed. `lengths` is `[steps, sequences]`."""
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    step_count, batch_size = lengths.shape
    median = np.median(lengths)
    print(f"{hardware}; torch {torch.__version__}; transformers {transformers.__version__}")
    print(f"A random {model_type} of {millions:,.0f}M weights; {step_count} steps of {batch_size} sequences")
    print(f"Lengths: median {median:.0f}, longest {lengths.max()}; common prefix {prefix_length}\n", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, by default the process's own, and return its exit status."""
    parser = _parser()
    options = _parse_options(parser, arguments)
    device = torch.device(options.device)
    random = np.random.default_rng(0)
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    try:
        config = _model_config(options.model, device.type)
        lengths = _draw_lengths(options.lengths, options.steps * options.batch_size, device.type, random)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config).float().eval()  # Without dropout.
    except (OSError, ValueError) as error:
        parser.error(str(error).splitlines()[0])

    vocab_size = config.get_text_config().vocab_size
    prefix_length = int(np.median(lengths)) // 2 if options.prefix is None else options.prefix
    prefix = random.integers(vocab_size, size=prefix_length)
    lengths = lengths.reshape(options.steps, -1)
    steps = []
    for step_lengths in lengths.tolist():
        steps.append([_random_sequence(length, prefix, vocab_size, random) for length in step_lengths])

    _print_setup(config.model_type, model, lengths, prefix_length, device)
    results = [*check_kernels(device), *check_mixers(device), *time_training(model, steps, device)]
    print(as_table(results))
    print("\nErrors are relative: a kernel's to each sequence computed alone, a step's to the padded gradient.")
    print("Memory is what a step takes beyond the weights and the optimizer.")
    failure_count = sum(result.has_failed for result in results)
    print(f"\n{failure_count} of these FAILED." if failure_count else "\nEverything matches.")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
