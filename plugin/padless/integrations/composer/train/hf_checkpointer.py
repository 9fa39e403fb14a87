"""`hf_checkpointer`: a folder that plain transformers loads."""

import contextlib
import copy
import dataclasses
import tempfile
from pathlib import Path

import torch
from composer.core import Callback, Event, State
from composer.loggers import Logger
from composer.utils import create_interval_scheduler, dist, format_name_with_dist_and_time
from transformers import PreTrainedModel

from padless.batching.distributed import all_finish_together
from padless.cli.meta_weights import weights_on_meta
from padless.integrations.composer.exports import Export
from padless.integrations.composer.internals import unwrapped_model
from padless.integrations.composer.models import FlatRowModel
from padless.integrations.composer.object_stores import Destination
from padless.model.device import whole_weights
from padless.model.patching import patched_attributes
from padless.objectives.merging import merged
from padless.util.errors import PadlessError

_PRECISIONS = ("float32", "float16", "bfloat16")


class HuggingFaceCheckpointer(Callback):
    """This callback saves to `save_folder/huggingface/NAME`, as Foundry's does. LoRA may be merged."""

    def __init__(
        self,
        save_folder: str,
        save_interval: str | int,
        huggingface_folder_name: str = "ba{batch}",
        precision: str = "float32",
        overwrite: bool | None = None,
        merge_lora: bool | None = None,
    ) -> None:
        if precision not in _PRECISIONS:
            raise ValueError(f"`precision` is one of {', '.join(_PRECISIONS)}.")
        self._export = Export(save_folder, huggingface_folder_name, overwrite, merge_lora)
        self._dtype = getattr(torch, precision)
        self._is_due = create_interval_scheduler(save_interval, include_end_of_training=True)
        self._never_replaces = overwrite is False
        self._last_step = -1

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        self._export.run_event(event, state, logger)
        if state.get_elapsed_duration() is not None and self._is_due(state, event):
            self.save(state)

    def save(self, state: State) -> None:
        """Save the model, at most once a step. All ranks call this together."""
        if self._last_step == state.timestamp.batch.value:
            return
        self._last_step = state.timestamp.batch.value
        address = format_name_with_dist_and_time(self._export.address, state.run_name, state.timestamp)
        wrapper = unwrapped_model(state)
        with (
            patched_attributes((wrapper, "should_save_peft_only", False))
            if self._export.merges(wrapper)
            else contextlib.nullcontext()
        ):
            weights = whole_weights(state.model)
        destination = Destination(address, state.run_name)
        with all_finish_together():
            if dist.get_global_rank() == 0:
                self._check_may_write(address)
                with tempfile.TemporaryDirectory(prefix=".padless-", dir=destination.local_folder) as scratch:
                    self._write(wrapper, weights, scratch)
                    for path in sorted(Path(scratch).rglob("*")):
                        if path.is_file():
                            destination.move(path, str(path.relative_to(scratch)))

    def _check_may_write(self, address: str) -> None:
        if self._never_replaces and Path(address).is_dir() and any(Path(address).iterdir()):
            raise PadlessError(f"{address} exists. Move it, or set `hf_checkpointer.overwrite: true`.")

    def _write(self, wrapper: FlatRowModel, weights: dict[str, torch.Tensor], folder: str) -> None:
        inner = wrapper.scorer.backbone.inner
        state_dict = {
            name.removeprefix("model."): weight for name, weight in weights.items() if name.startswith("model.")
        }
        model, is_plain = wrapper.model, not wrapper.using_peft
        if self._export.merges(wrapper):
            model = inner = _merged_copy(model, inner, state_dict)
            state_dict, is_plain = model.state_dict(), True
        tied = _tied_weights(inner)
        state_dict = {
            name: weight.to(self._dtype) if weight.is_floating_point() else weight
            for name, weight in state_dict.items()
            if name not in tied
        }
        model.save_pretrained(folder, state_dict=state_dict)
        if is_plain:
            _write_config(inner, self._dtype, folder)
        tokenizer = self._export.tokenizer(wrapper.tokenizer)
        tokenizer.save_pretrained(folder)
        self._export.complete(folder, wrapper, tokenizer)
        generation_config = self._export.generation_config(inner)
        if generation_config:
            generation_config.save_pretrained(folder)


def _merged_copy(adapted: PreTrainedModel, inner: PreTrainedModel, weights: dict[str, torch.Tensor]) -> PreTrainedModel:
    """Build the model anew from all its weights, and merge its adapter. The one that is trained may be sharded."""
    from peft import get_peft_model

    # Some ways to start an adapter change the base's weights, which are given here as they are now.
    lora_config = dataclasses.replace(adapted.active_peft_config, init_lora_weights=False)
    with torch.random.fork_rng([]), weights_on_meta():
        model = get_peft_model(type(inner)(copy.deepcopy(inner.config)), lora_config)
    model.load_state_dict(
        {
            name: weight.to("cpu", torch.float32 if weight.is_floating_point() else None, copy=True)
            for name, weight in weights.items()
        },
        assign=True,
    )
    plain = merged(model)
    if inner.can_generate():
        plain.generation_config = inner.generation_config
    return plain


def _tied_weights(model: PreTrainedModel) -> set[str]:
    """Return the names of the weights that are copies of others, and so are not saved."""
    if not getattr(model.config, "tie_word_embeddings", False):
        return set()
    return set(model._tied_weights_keys or ())


def _write_config(model: PreTrainedModel, dtype: torch.dtype, folder: str) -> None:
    """Save the model's config with the dtype of the saved weights, and with the cache that training turns off."""
    config = copy.deepcopy(model.config)
    config.torch_dtype = dtype
    config.get_text_config().use_cache = True
    config.save_pretrained(folder)
