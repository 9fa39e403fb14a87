"""The weights that may be a run's reference, and the digest that tells whether they are."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from padless.batching.distributed import gather_objects
from padless.batching.flat import Batch
from padless.model.device import is_sharded, whole_weights
from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.objective import LiveModel
from padless.model.patching import patched_attributes
from padless.model.remote_code import explain_remote_code, hub_options_for
from padless.model.scorer import Scorer
from padless.model.scores import Scores
from padless.model.unpickling import load_checkpoint
from padless.objectives.merging import plain_model_for
from padless.util.disk import digest
from padless.util.errors import PadlessError

_ADAPTER = re.compile(r"lora_|modules_to_save")
_ZERO_AT_FIRST = re.compile(r"lora_B|lora_embedding_A")  # While these are zero, an adapter changes nothing.
_NO_EFFECT = re.compile(r"_.*|.*_version|architectures|use_cache|(torch_)?dtype|.*_token_id")  # Keys of a config.


class Candidate(NamedTuple):
    """A model that may have the reference's weights."""

    weights_digest: str
    scorer: Scorer
    score: Callable[[Batch], Scores]


def config_digest(config: PretrainedConfig) -> str:
    """Return a digest of the settings that can change a model's results."""
    return digest({key: value for key, value in config.to_dict().items() if not _NO_EFFECT.fullmatch(key)})


def weights_digest(model: nn.Module, *, without_adapter: bool = False) -> str:
    """Return a digest of the weights' values alone, so that wrappers and their names do not matter.

    All ranks call this together. An adapter that changes nothing yet is left out.
    """
    weights = whole_weights(model) if is_sharded(model) else model.state_dict()
    is_adapter_trained = any(weight.any() for name, weight in weights.items() if _ZERO_AT_FIRST.search(name))
    counts_adapter = is_adapter_trained and not without_adapter
    checksums = set()
    for name, weight in weights.items():
        is_weight = isinstance(weight, Tensor) and weight.is_floating_point()
        if is_weight and (counts_adapter or not _ADAPTER.search(name)):
            checksums.add(xxhash.xxh3_128_hexdigest(weight.detach().float().cpu().contiguous().numpy().data))
    return gather_objects(digest(sorted(checksums)))[0]


def adapter_weights(model: nn.Module) -> dict[nn.Parameter, Tensor]:
    """Return a copy of each of LoRA's own weights, on the host."""
    copies = {}
    for name, weight in model.named_parameters():
        if _ADAPTER.search(name) and not weight.is_meta:
            copies[weight] = weight.detach().to("cpu", copy=True)
    return copies


@contextlib.contextmanager
def as_it_is(live: LiveModel) -> Iterator[Candidate]:
    """Give the model that is trained, with the weights that it has now."""
    yield Candidate(weights_digest(live.root), live.scorer, live.score)


@contextlib.contextmanager
def without_adapter(live: LiveModel) -> Iterator[Candidate]:
    """Give the model that is trained, with its adapter switched off."""
    # PEFT's own switch also freezes the adapter, which FSDP does not survive.
    layers = [module for module in live.root.modules() if "_disable_adapters" in vars(module)]
    with patched_attributes(*((layer, "_disable_adapters", True) for layer in layers)):
        yield Candidate(weights_digest(live.root, without_adapter=True), live.scorer, live.score)


@contextlib.contextmanager
def with_adapter(live: LiveModel, adapter: dict[nn.Parameter, Tensor]) -> Iterator[Candidate]:
    """Give the model that is trained, with other values in its adapter."""
    trained = {weight: weight.data for weight in adapter}
    try:
        for weight, value in adapter.items():
            weight.data = value.to(weight)
        with as_it_is(live) as candidate:
            yield candidate
    finally:
        for weight, value in trained.items():
            weight.data = value
        torch.clear_autocast_cache()


@contextlib.contextmanager
def loaded(
    live: LiveModel, name: str, *, config: PretrainedConfig | None = None, checkpoint: str | None = None
) -> Iterator[Candidate]:
    """Give a second model, which is whole on each device for as long as the context lasts."""
    model = _load(live, name, config)
    if checkpoint and Path(checkpoint).is_file():
        saved = load_checkpoint(checkpoint)["state"]["model"]  # As Composer has loaded it.
        model.load_state_dict({key.removeprefix("model."): weight for key, weight in saved.items()}, strict=False)
    scorer = Scorer(HuggingFaceBackbone(model.to(live.device)), share_prefixes=True)
    score = partial(scorer.score, model, device=live.device, needs="logprobs")
    try:
        yield Candidate(weights_digest(model), scorer, score)
    finally:
        model.to("meta")  # This frees the weights at once, whatever still refers to the model.


def _load(live: LiveModel, name: str, config: PretrainedConfig | None) -> PreTrainedModel:
    """Load a model in the precision of the one that is trained."""
    trained = live.scorer.backbone
    dtype = next(weight.dtype for weight in trained.inner.parameters() if weight.is_floating_point())
    overrides = {} if config is None else {"config": copy.deepcopy(config)}
    hub_options = hub_options_for(name, trained.inner)
    try:
        with torch.random.fork_rng([]), explain_remote_code(name, "model.trust_remote_code"):
            plain_name = plain_model_for(name, hub_options)
            model = AutoModelForCausalLM.from_pretrained(plain_name, torch_dtype=dtype, **hub_options, **overrides)
    except (OSError, ValueError, RuntimeError) as error:
        raise PadlessError(f"Cannot load the reference model {name}: {str(error).splitlines()[0]}") from error
    vocabulary = model.config.get_text_config().vocab_size
    if vocabulary != trained.config.vocab_size:
        raise PadlessError(
            f"The reference model {name} has {vocabulary:,} tokens, and the model {trained.config.vocab_size:,}. Name "
            "a reference with the same tokenizer."
        )
    return model
