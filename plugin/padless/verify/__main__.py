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
from padless.verify.methods import LabelledSequence, Step, methods_for
from padless.verify.report import describe_machine, write_report
from padless.verify.scans import check_mixers
from padless.verify.table import Result, as_table
from padless.verify.training import largest_steps_that_fit, time_training

# The default model has the shape of SmolLM2-360M on a GPU, and a sliver of it on CPU.
_SHAPES = {
    "cuda": {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49152},
    "cpu": {"hidden_size": 240, "intermediate_size": 640, "num_hidden_layers": 2, "vocab_size": 4096},
}
_MEDIAN_LENGTH = {"cuda": 400, "cpu": 80}
# The default lengths are log-normal, as those of chats are.
_LENGTH_SIGMA, _LONGEST_OVER_MEDIAN = 0.8, 8
_DEFAULT_STEPS = {"cuda": 20, "cpu": 4}
_BATCH_SIZES = {"cuda": 128, "cpu": 8}  # On a GPU this is lowered until padded batches fit.
# The recurrent model is one period of Qwen3.5's layers: three gated delta nets, and attention.
_RECURRENT_SHAPES = {
    "cuda": {"hidden_size": 2048, "intermediate_size": 6144, "linear_num_value_heads": 16},
    "cpu": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "linear_num_value_heads": 1,
        "linear_num_key_heads": 1,
        "head_dim": 16,
    },
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m padless.verify", description=__doc__)
    parser.add_argument("--model", help="a config.json, its folder, or a name on the hub. No weights are read")
    parser.add_argument("--lengths", nargs="+", metavar="N", help="lengths in tokens, or a file that lists them")
    parser.add_argument("--prefix", type=int, metavar="N", help="tokens that all sequences begin with")
    parser.add_argument("--batch-size", type=int, metavar="N", help="sequences in a step. By default they fill a GPU")
    parser.add_argument("--steps", type=int, metavar="N", help="timed, for each way")
    parser.add_argument("--device", choices=_SHAPES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the table there, with the versions")
    return parser


def _parse_options(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> argparse.Namespace:
    options = parser.parse_args(arguments)
    if options.steps is None:
        options.steps = _DEFAULT_STEPS[options.device]
    options.fills_device = options.batch_size is None and options.device == "cuda"
    if options.batch_size is None:
        options.batch_size = _BATCH_SIZES[options.device]
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json takes a file in a folder that exists, and not {options.json}")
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


def _describe_work(model: "transformers.PreTrainedModel", steps: list[Step], prefix_length: int) -> list[str]:
    """Say what is about to be timed."""
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    lengths = [len(sequence.tokens) for step in steps for sequence in step]
    return [
        f"A random {model.config.model_type} of {millions:,.0f}M weights; steps of {len(steps[0])} sequences",
        f"Lengths: median {np.median(lengths):.0f}, longest {max(lengths)}; common prefix {prefix_length}",
    ]


def _random_model(config: "transformers.PretrainedConfig", device: torch.device) -> "transformers.PreTrainedModel":
    with device:
        return transformers.AutoModelForCausalLM.from_config(config).float().eval()  # Without dropout.


def _time_recurrent_model(steps: list[Step], vocab_size: int, device: torch.device) -> list[Result]:
    """Time a few layers of Qwen3.5, padded and with padless, if this transformers has them."""
    if "qwen3_5_text" not in transformers.CONFIG_MAPPING:
        return []
    shape = {"num_hidden_layers": 4, "vocab_size": min(vocab_size, 4096), **_RECURRENT_SHAPES[device.type]}
    model = _random_model(transformers.AutoConfig.for_model("qwen3_5_text", **shape), device)

    def within_vocabulary(sequence: LabelledSequence) -> LabelledSequence:
        tokens = sequence.tokens % shape["vocab_size"]
        return LabelledSequence(tokens, np.where(sequence.labels == IGNORED, IGNORED, tokens))

    methods = [method for method in methods_for(model, device) if method.side == "padded" or "shar" in method.name]
    results = time_training(model, methods, [list(map(within_vocabulary, step)) for step in steps], device)
    return [result._replace(name=f"gated delta nets: {result.name}") for result in results]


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
        model = _random_model(config, device)
    except (OSError, ValueError) as error:
        parser.error(str(error).splitlines()[0])

    vocab_size = config.get_text_config().vocab_size
    prefix_length = int(np.median(lengths)) // 2 if options.prefix is None else options.prefix
    prefix = random.integers(vocab_size, size=prefix_length)
    lengths = lengths.reshape(options.steps, -1)
    steps = []
    for step_lengths in lengths.tolist():
        steps.append([_random_sequence(length, prefix, vocab_size, random) for length in step_lengths])

    methods = methods_for(model, device)
    if options.fills_device:
        steps = largest_steps_that_fit(model, methods[0], steps, device)
    machine, work = describe_machine(device), _describe_work(model, steps, prefix_length)
    print("{device}; torch {torch}; transformers {transformers}".format_map(machine), *work, "", sep="\n", flush=True)
    results = [*check_kernels(device), *check_mixers(device), *time_training(model, methods, steps, device)]
    del model, methods
    results += _time_recurrent_model(steps, vocab_size, device)
    if options.json:
        write_report(options.json, machine, work, results)
    print(as_table(results))
    print("\nErrors are relative: a kernel's to each sequence computed alone, a step's to the padded gradient.")
    print("Speed and tokens are against the fastest of the padded rows above.")
    print("Memory is what a step takes beyond the weights and the optimizer.")
    failure_count = sum(result.has_failed for result in results)
    print(f"\n{failure_count} of these FAILED." if failure_count else "\nEverything matches.")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
