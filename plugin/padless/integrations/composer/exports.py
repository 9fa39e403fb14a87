"""What padless adds to an `hf_checkpointer`, Foundry's or its own."""

import contextlib
import copy
import os
from typing import TYPE_CHECKING

import numpy as np
from composer.core import Callback, Event, State
from composer.loggers import Logger
from composer.models.huggingface import maybe_get_underlying_model
from torch import nn

from padless.batching.metadata import METADATA
from padless.batching.rank_batches import RankBatches
from padless.config.dataset import FinetuningConfig, TextConfig
from padless.data.examples.chats.probes import CALL, REPLY, USER, probe_chat
from padless.data.examples.chats.turns import Conversation
from padless.data.examples.sequences import SequenceBuilder
from padless.data.examples.tokenizer import Tokenizer
from padless.integrations.composer.data_spec import Loader
from padless.integrations.composer.internals import unwrapped_model
from padless.integrations.composer.outputs import OutputGuard
from padless.integrations.composer.portable_tokenizer import make_portable
from padless.objectives.merging import BASE_CONFIG, is_adapter, is_merged_copy
from padless.util.errors import BadRow, PadlessError

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

_FIRST_ROWS = 64


class Export(Callback):
    """This gives an export the chat template and stop tokens of training, and keeps it off another run's export.

    The tokenizer and the model of the run are never changed.
    """

    def __init__(
        self, save_folder: str, folder_name: str, overwrite: bool | None, merge_lora: bool | None = None
    ) -> None:
        if merge_lora not in (None, True, False):
            raise PadlessError(f"`hf_checkpointer.merge_lora` is true or false, not {merge_lora!r}.")
        self._merge_lora = merge_lora
        self.address = os.path.join(save_folder, "huggingface", folder_name)
        self._guard = OutputGuard("export", "hf_checkpointer", overwrite)
        self._batches: RankBatches | None = None
        self._has_met_chats: bool | None = None  # In data that is tokenised as it is read. None before any step.

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        """Check the folder before training, and note whether chats are trained."""
        super().run_event(event, state, logger)
        self._guard.run_event(event, state)
        if event in (Event.AFTER_LOAD, Event.FIT_START):
            self.merges(unwrapped_model(state))
            # With `only_hf_checkpoint` there is no fit, and only the step that was loaded is saved.
            self._guard.check(state, self.address, ["*"], only_this_step=event == Event.AFTER_LOAD)
            self._batches = state.train_dataloader.dataset if isinstance(state.train_dataloader, Loader) else None
        elif event == Event.BATCH_START and self._batches is not None and not self._has_met_chats:
            counts = state.batch[METADATA].counts
            self._has_met_chats = bool(counts and counts["chats"])

    def merges(self, wrapper: nn.Module) -> bool:
        """Tell whether an adapter is merged into the export, as by default one that cannot stand alone is."""
        if not getattr(wrapper, "using_peft", False):
            return False
        inner = maybe_get_underlying_model(wrapper.model)
        if not is_merged_copy(inner.name_or_path):
            # transformers would give a classifier's adapter a base with two labels.
            return inner.get_output_embeddings() is None if self._merge_lora is None else self._merge_lora
        if self._merge_lora is False:
            raise PadlessError(
                "This run starts from an adapter, so its own adapter has no base that lasts. Remove `merge_lora: "
                "false`, or start from an export that was made with `merge_lora: true`."
            )
        return True

    def complete(self, folder: str, wrapper: nn.Module, tokenizer: "PreTrainedTokenizerBase | None") -> None:
        """Add to a folder that has the model and this tokenizer what the next run needs of it."""
        make_portable(folder, tokenizer)
        if is_adapter(folder):
            config = copy.deepcopy(maybe_get_underlying_model(wrapper.model).config)
            config.get_text_config().use_cache = True
            config.to_json_file(os.path.join(folder, BASE_CONFIG))

    def tokenizer(self, original: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
        """Return the tokenizer to save. If sources differ in their template, the first is the default."""
        templates = []
        for builder in self._chat_builders():
            if builder.chat_template.effective not in templates:
                templates.append(builder.chat_template.effective)
        if original is None or not templates or templates == [original.chat_template]:
            return original
        exported = copy.deepcopy(original)
        first, *others = templates
        exported.chat_template = first
        if others:
            named = dict(first) if isinstance(first, dict) else {"default": first}
            for number, template in enumerate(others, 2):
                named[f"template_{number}"] = template["default"] if isinstance(template, dict) else template
            exported.chat_template = named
        return exported

    def generation_config(self, model: "PreTrainedModel") -> "GenerationConfig | None":
        """Return the model's generation config with the trained stop tokens added, or None if it needs no change."""
        original = getattr(model, "generation_config", None)
        if original is None or not model.can_generate():
            return None
        known = original.eos_token_id
        if not isinstance(known, list):
            known = [] if known is None else [known]
        missing = sorted(self._stop_tokens() - set(known))
        if not missing:
            return None
        config = copy.deepcopy(original)
        config.eos_token_id = [*known, *missing]
        config._from_model_config = False  # Otherwise transformers may derive it from the model's config again.
        return config

    def _has_chats(self, batches: RankBatches, source: int) -> bool:
        """Tell whether the source of this index has given chats to train on."""
        dataset, order = batches.schedule.dataset, batches.schedule.order
        stores = dataset.known_stores()
        if stores:
            of_source = stores if batches.config.dataset.is_streamed else [stores[source]]
            return any(store.counts["chats"] for store in of_source)
        if self._has_met_chats is not None:
            return self._has_met_chats
        _, reading = dataset.read(order.at(0, np.arange(min(order.size(0), _FIRST_ROWS))).indices)
        return bool(reading.row_log and reading.row_log.counts["chats"])

    def _chat_builders(self) -> list[SequenceBuilder]:
        """Return a builder for each source that has chats, or that names a template."""
        if self._batches is None:
            return []
        tokenizer, builders = Tokenizer(self._batches.tokenizer), []
        for index, source in enumerate(self._batches.config.sources):
            keys = source.dataset
            if isinstance(keys, FinetuningConfig) and (keys.chat_template or self._has_chats(self._batches, index)):
                builders.append(SequenceBuilder(keys, tokenizer))
        return builders

    def _stop_tokens(self) -> set[int]:
        """Return the tokens with which the trained replies, responses and documents end."""
        if self._batches is None:
            return set()
        tokenizer = self._batches.tokenizer
        stops = {tokenizer.eos_token_id}
        for source in self._batches.config.sources:
            if isinstance(source.dataset, TextConfig):
                stops.add(source.dataset.eos_token_id)
        for builder in self._chat_builders():
            # The last piece of a marker that is spelt in ordinary tokens would stop generation in ordinary text.
            stops |= _last_tokens_of_replies(builder, tokenizer) & tokenizer.added_tokens_decoder.keys()
        return stops - {None}


def _last_tokens_of_replies(builder: SequenceBuilder, tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    """Return the token with which the template ends a reply, and that with which it ends a tool call."""
    tokens = set()
    for kind in (REPLY, CALL):
        chat = Conversation(probe_chat([USER, kind]))
        with contextlib.suppress(BadRow):  # A template may have no place for calls.
            reply = builder.writer(chat).last_reply(chat)
            tokens.add(tokenizer.encode(reply.with_context.rstrip(), add_special_tokens=False)[-1])
    return tokens
