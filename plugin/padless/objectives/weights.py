"""The weights that may be a run's reference, and the digest that tells whether they are."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from padless.batching.distributed import gather_objects
from padless.model.device import is_sharded, whole_weights
from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.patching import patched_attributes
from padless.model.runner import FlatRunner
from padless.util.disk import digest
from padless.util.errors import PadlessError

_ADAPTER = re.compile(r"lora_|modules_to_save")
_ZERO_AT_FIRST = re.compile(r"lora_B|lora_embedding_A")
_NO_EFFECT = re.compile(r"_.*|.*_version|architectures|use_cache|(torch_)?dtype|.*_token_id")


class Live(NamedTuple):
    """The model that is trained, as its host runs it."""

    root: nn.Module  # With whatever FSDP has wrapped.
    runner: FlatRunner
    forward: Callable[[Any], Any]
    device: torch.device


class Candidate(NamedTuple):
    weights: str  # Their digest.
    runner: FlatRunner
    forward: Callable[[Any], Any]


def config_digest(config: Any) -> str:
    return digest({key: value for key, value in config.to_dict().items() if not _NO_EFFECT.fullmatch(key)})


def weights_digest(model: nn.Module, *, without_adapter: bool = False) -> str:
    """Of the values alone, so that wrappers and their names do not matter. All ranks call this together."""
    weights = whole_weights(model) if is_sharded(model) else model.state_dict()
    without_adapter |= not any(each.any() for name, each in weights.items() if _ZERO_AT_FIRST.search(name))
    found = {
        xxhash.xxh3_128_hexdigest(each.detach().float().cpu().contiguous().numpy())
        for name, each in weights.items()
        if isinstance(each, Tensor) and each.is_floating_point() and not (without_adapter and _ADAPTER.search(name))
    }
    return gather_objects(digest(sorted(found)))[0]


def adapter_weights(model: nn.Module) -> dict[nn.Parameter, Tensor]:
    """A host's copy of LoRA's own weights."""
    own = (each for name, each in model.named_parameters() if _ADAPTER.search(name) and not each.is_meta)
    return {each: each.detach().to("cpu", copy=True) for each in own}


@contextlib.contextmanager
def as_it_is(live: Live) -> Iterator[Candidate]:
    yield Candidate(weights_digest(live.root), live.runner, live.forward)


@contextlib.contextmanager
def without_adapter(live: Live) -> Iterator[Candidate]:
    # PEFT's own switch also freezes the adapter, which FSDP does not survive.
    layers = (each for each in live.root.modules() if "_disable_adapters" in vars(each))
    with patched_attributes(*((each, "_disable_adapters", True) for each in layers)):
        yield Candidate(weights_digest(live.root, without_adapter=True), live.runner, live.forward)


@contextlib.contextmanager
def with_adapter(live: Live, weights: dict[nn.Parameter, Tensor]) -> Iterator[Candidate]:
    trained = {each: each.data for each in weights}
    try:
        for each, value in weights.items():
            each.data = value.to(each)
        with as_it_is(live) as candidate:
            yield candidate
    finally:
        for each, value in trained.items():
            each.data = value
        torch.clear_autocast_cache()


@contextlib.contextmanager
def loaded(live: Live, name: str, *, config: Any = None, checkpoint: str | None = None) -> Iterator[Candidate]:
    """A second model, whole on each device, for as long as the pass takes."""
    own = live.runner.backbone
    dtype = next(each for each in own.inner.parameters() if each.is_floating_point()).dtype
    given = {} if config is None else {"config": copy.deepcopy(config)}
    try:
        with torch.random.fork_rng([]):
            model = AutoModelForCausalLM.from_pretrained(name, torch_dtype=dtype, **given)
    except (OSError, ValueError, RuntimeError) as error:
        raise PadlessError(f"Cannot load the reference model {name}: {str(error).splitlines()[0]}") from error
    if (size := model.config.get_text_config().vocab_size) != own.config.vocab_size:
        raise PadlessError(
            f"The reference model {name} has {size:,} tokens, and the model {own.config.vocab_size:,}. Name a "
            "reference with the same tokenizer."
        )
    if checkpoint and Path(checkpoint).is_file():
        saved = torch.load(checkpoint, "cpu", weights_only=False)["state"]["model"]  # As Composer has loaded it.
        model.load_state_dict({key.removeprefix("model."): each for key, each in saved.items()}, strict=False)
    runner = FlatRunner(HuggingFaceBackbone(model.to(live.device)), True)
    runner.takes_pairs = True

    def forward(batch: Any) -> Any:
        return runner(model, batch, live.device, is_training=False, needs_logits=False)

    try:
        yield Candidate(weights_digest(model), runner, forward)
    finally:
        model.to("meta")  # Frees the weights at once, whatever still refers to the model.
        live.runner.make_latest()
