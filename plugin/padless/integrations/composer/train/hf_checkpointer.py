"""`hf_checkpointer`: a folder that plain transformers loads."""

import copy
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from composer.core import Callback, Event, State
from composer.loggers import Logger
from composer.utils import create_interval_scheduler, dist, format_name_with_dist_and_time

from padless.batching.distributed import all_finish_together
from padless.integrations.composer.internals import unwrapped_model
from padless.integrations.composer.object_stores import Destination
from padless.model.device import whole_weights
from padless.util.errors import PadlessError

_PRECISIONS = ("float32", "float16", "bfloat16")


class HuggingFaceCheckpointer(Callback):
    """Saves to `save_folder/huggingface/NAME`, as Foundry's does. Of a LoRA model it saves the adapter."""

    def __init__(
        self,
        save_folder: str,
        save_interval: str | int,
        huggingface_folder_name: str = "ba{batch}",
        precision: str = "float32",
        overwrite: bool = True,
    ) -> None:
        if precision not in _PRECISIONS:
            raise ValueError(f"`precision` is one of {', '.join(_PRECISIONS)}.")
        self._folder, self._name, self._dtype = save_folder, huggingface_folder_name, getattr(torch, precision)
        self._is_due = create_interval_scheduler(save_interval, include_end_of_training=True)
        self._overwrites, self._last_step = overwrite, -1

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if state.get_elapsed_duration() is not None and self._is_due(state, event):
            self.save(state)

    def save(self, state: State) -> None:
        """On all ranks together."""
        if self._last_step == state.timestamp.batch.value:
            return
        self._last_step, wrapper = state.timestamp.batch.value, unwrapped_model(state)
        address = os.path.join(self._folder, "huggingface", self._name)
        address = format_name_with_dist_and_time(address, state.run_name, state.timestamp)
        weights = whole_weights(state.model)
        destination = Destination(address, state.run_name)
        with all_finish_together():
            if dist.get_global_rank() == 0:
                if not self._overwrites and Path(address).is_dir() and any(Path(address).iterdir()):
                    raise PadlessError(f"{address} exists. Move it, or set `hf_checkpointer.overwrite: true`.")
                with tempfile.TemporaryDirectory(prefix=".padless-", dir=destination.local_folder) as scratch:
                    self._write(wrapper, weights, scratch)
                    for path in sorted(each for each in Path(scratch).rglob("*") if each.is_file()):
                        destination.move(path, str(path.relative_to(scratch)))

    def _write(self, wrapper: Any, weights: dict[str, torch.Tensor], folder: str) -> None:
        inner = wrapper.runner.backbone.inner
        is_tied = getattr(inner.config, "tie_word_embeddings", False)
        copies = {f"model.{name}" for name in inner._tied_weights_keys or ()} if is_tied else set()
        own = {
            name.removeprefix("model."): weight.to(self._dtype) if weight.is_floating_point() else weight
            for name, weight in weights.items()
            if name.startswith("model.") and name not in copies
        }
        wrapper.model.save_pretrained(folder, state_dict=own)
        if not wrapper.using_peft:
            config = copy.deepcopy(inner.config)
            config.torch_dtype, config.get_text_config().use_cache = self._dtype, True
            config.save_pretrained(folder)
        wrapper.tokenizer.save_pretrained(folder)
