"""From a flat row of pairs to their loss. Sequences alternate: chosen, rejected."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers.utils import ModelOutput

from padless.batching.flat import LOSS_WEIGHTS
from padless.batching.layout import HostCopy, LayoutOptions
from padless.batching.metadata import METADATA, BatchMetadata
from padless.config.model import DPOKeys
from padless.model.backbone import Backbone
from padless.model.device import to_device
from padless.model.flat_pass import FlatOutput, FlatPass
from padless.model.inputs import FlatInputs
from padless.model.runner import FlatRunner, Sharing
from padless.objectives.losses import Answers, choose_loss
from padless.objectives.reference import Reference, sequence_keys


@dataclass
class PairOutput(ModelOutput):
    loss: Tensor | None = None  # The mean over pairs.
    # One entry for each pair, without gradients.
    pair_losses: Tensor | None = None
    chosen_rewards: Tensor | None = None
    rejected_rewards: Tensor | None = None
    computed_tokens: int | None = None


class PairRunner(FlatRunner):
    takes_pairs = True

    def __init__(self, backbone: Backbone, share_prefixes: Sharing) -> None:
        super().__init__(backbone, share_prefixes)
        backbone.switch_off_dropout()

    def _output(self, output: FlatOutput, batch: Mapping[str, Any], losses: Tensor, rewards: Tensor) -> PairOutput:
        """Filler has no pair. Its loss is a sum of nothing, which still gives every weight a gradient."""
        if LOSS_WEIGHTS in batch:
            row = HostCopy(batch)
            targets = np.flatnonzero(row.is_target)
            losses = losses * batch[LOSS_WEIGHTS][0, targets[np.searchsorted(targets, row.bounds[:-1:2])]].to(losses)
        loss = losses.sum() / max(len(losses), 1) + (0 if output.router_loss is None else output.router_loss)
        rewards = rewards.detach()
        return PairOutput(loss, losses.detach(), rewards[::2], rewards[1::2], output.computed_tokens)


class DPORunner(PairRunner):
    def __init__(self, backbone: Backbone, share_prefixes: Sharing, keys: DPOKeys) -> None:
        super().__init__(backbone, share_prefixes)
        self._keys = keys
        self._loss, needs_reference = choose_loss(keys.loss_type)
        self.reference = Reference(backbone, keys.reference_model_name_or_path) if needs_reference else None

    def _make_pass(self, inputs: FlatInputs, *, can_chunk: bool, needs_logits: bool) -> FlatPass:
        return FlatPass(self.backbone, inputs, is_chunked=can_chunk, differentiates_sequences=True)

    @torch.compiler.disable
    def _finish(self, output: Any, batch: Mapping[str, Any]) -> Any:
        metadata: BatchMetadata = batch[METADATA]
        if self.reference and self.reference.is_computing:
            return output
        log_probs = -output.sequence_losses[: len(metadata.lengths)]
        lengths = to_device(np.array(metadata.targets, np.float32), log_probs.device)
        references = (
            to_device(self.reference.look_up(sequence_keys(batch)), log_probs.device) if self.reference else None
        )
        both = Answers(log_probs, lengths, references)
        chosen, rejected = (Answers(*(each if each is None else each[side::2] for each in both)) for side in (0, 1))
        losses = self._loss(chosen, rejected, self._keys) - self._keys.sft_alpha * chosen.mean_log_prob
        rewards = self._keys.beta * (both.log_ratio if self.reference else both.mean_log_prob)
        return self._output(output, batch, losses, rewards)


class RewardRunner(PairRunner):
    """Bradley-Terry. A sequence is scored where transformers scores it: at its last token that is not the pad token."""

    def layout_options(self, is_training: bool) -> LayoutOptions:
        return super().layout_options(is_training)._replace(skips_unlabelled_ends=False)

    def _make_pass(self, inputs: FlatInputs, *, can_chunk: bool, needs_logits: bool) -> FlatPass:
        row, pad = inputs.row, getattr(self.backbone.config, "pad_token_id", None)
        places = np.arange(len(row.tokens)) * (row.tokens != (-1 if pad is None else pad))
        inputs.read_only_at(np.maximum(np.maximum.reduceat(places, row.bounds[:-1]), row.bounds[:-1]))
        return FlatPass(self.backbone, inputs, is_chunked=False)

    @torch.compiler.disable
    def _finish(self, output: Any, batch: Mapping[str, Any]) -> Any:
        scores = output.logits.flatten().float()[: len(batch[METADATA].lengths)]
        return self._output(output, batch, -logsigmoid(scores[::2] - scores[1::2]), scores)
