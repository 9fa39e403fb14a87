"""Running flat rows with every shortcut that is exact for the model. `FlatModel` and Composer's wrappers share it."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from padless.batching.fed_model import note_model
from padless.batching.layout import LayoutOptions
from padless.batching.metadata import METADATA
from padless.model.backbone import Backbone
from padless.model.check import Abilities, check
from padless.model.flat_pass import FlatOutput, FlatPass
from padless.model.inputs import FlatInputs
from padless.model.patching import other_checkpoints
from padless.util.errors import PadlessError, warn_once

FP8_TOKEN_MULTIPLE = 16

Sharing = bool | Literal["always"]


def wrong_kind_of_batch(*, has_pairs: bool) -> PadlessError:
    if has_pairs:
        return PadlessError(
            "Pairs need a model for pairs. Set the model's `name` to `padless_dpo` or `padless_reward`. In Python, use "
            "`padless.DPO` or `RewardModel` with Composer, and `padless.FlatDPO` or `FlatReward` with `Steps`."
        )
    return PadlessError(
        "This model trains and evaluates on pairs. Set each loader's `name` to `padless_preference`, or the model's "
        "to `padless_causal_lm`. In Python, the kind of `Steps` is `preference`."
    )


class FlatRunner:
    takes_pairs = False
    model: Any = None

    def __init__(self, backbone: Backbone, share_prefixes: Sharing) -> None:
        if not isinstance(share_prefixes, bool) and share_prefixes != "always":
            raise PadlessError(f"`share_prefixes` is true, false or always, not {share_prefixes!r}.")
        self.backbone, self._share_prefixes = backbone, share_prefixes
        self.abilities: Abilities | None = None  # Known once the start-up check has run.
        self.token_multiple = 1
        self.make_latest()

    def make_latest(self) -> None:
        if self.model is not None:
            note_model(self.model())

    def run_check(self, model: nn.Module, device: torch.device) -> None:
        """All ranks call this together, once the model is on its device, sharded and in its precision."""
        kinds = {type(module).__module__ for module in model.modules()}
        if any(kind.startswith(("transformer_engine", "torchao.float8")) for kind in kinds):
            self.token_multiple = FP8_TOKEN_MULTIPLE
        self.backbone.checkpoint_patches = []
        self.abilities = check(self.backbone, model, device, self.token_multiple)
        self.backbone.checkpoint_patches = other_checkpoints(model)
        if self.abilities.why_not_chunk:
            warn_once(f"The logits of all targets are held at once, since {self.abilities.why_not_chunk}.")

    def layout_options(self, is_training: bool) -> LayoutOptions:
        backbone = self.backbone
        obstacle = backbone.why_not_share(is_training, minds_dropout=self._share_prefixes != "always")
        if self.abilities and not self.abilities.shares_prefixes:
            obstacle = backbone.why_not_share(False) or "the start-up check found that it changes this model's results"
        return LayoutOptions(
            shares_prefixes=bool(self._share_prefixes) and not obstacle,
            token_multiple=self.token_multiple,
            longest_sharing=backbone.longest_sharing,
            # A router's loss counts those tokens too, and some rotary frequencies go by a sequence's length.
            skips_unlabelled_ends=not (backbone.has_router_loss or backbone.longest_sharing),
            obstacle=obstacle if self._share_prefixes else None,
        )

    @torch.compiler.disable(recursive=False)
    def __call__(self, model: nn.Module, batch: Mapping[str, Any], device: torch.device, **mode: bool) -> Any:
        try:
            return self._finish(self._prepare(model, batch, device, **mode).run(model), batch)
        except NotImplementedError as error:
            raise self.backbone.refusal(str(error)) from error

    @torch.compiler.disable
    def _prepare(
        self, model: nn.Module, batch: Mapping[str, Any], device: torch.device, *, is_training: bool, needs_logits: bool
    ) -> FlatPass:
        self.make_latest()
        if (has_pairs := getattr(batch.get(METADATA), "keeps_groups_whole", False)) != self.takes_pairs:
            raise wrong_kind_of_batch(has_pairs=has_pairs)
        if self.abilities is None:
            self.run_check(model, device)
        assert self.abilities is not None
        inputs = FlatInputs(batch, self.layout_options(is_training), device)
        return self._make_pass(inputs, can_chunk=not self.abilities.why_not_chunk, needs_logits=needs_logits)

    def _make_pass(self, inputs: FlatInputs, *, can_chunk: bool, needs_logits: bool) -> FlatPass:
        return FlatPass(self.backbone, inputs, is_chunked=can_chunk and not needs_logits)

    @torch.compiler.disable
    def _finish(self, output: FlatOutput, batch: Mapping[str, Any]) -> Any:
        return output
