"""The patch that makes a model's padded calls run as trees."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from padless.batching.layout import LayoutOptions
from padless.model.hugging_face.modules import find_decoder
from padless.model.padded.calls import (
    CannotShare,
    check_head_reads_real_tokens,
    named_arguments,
    output_switches,
    read_call,
    uses_cache,
)
from padless.model.padded.decoder import DecoderBackbone, transformers_model_in
from padless.model.padded.interception import HANDLER, Forward, Interception, Keywords, intercept, stop_intercepting
from padless.model.padded.padding_check import PaddingRules, check_padding
from padless.model.padded.tree_call import TreeCall, mark_missing_cache
from padless.model.patching import Patch, patched_attributes
from padless.model.scorer import Scorer, Sharing
from padless.model.threads import claim_model, is_in_flat_pass, release_model
from padless.util.errors import PadlessError, warn_once

_Output = TypeVar("_Output")


class TokenCounts(NamedTuple):
    """The tokens of a patched model's calls so far, but for calls with a cache."""

    padded: int = 0  # Rows times width, which the stock model computes.
    fed: int = 0  # The real tokens.
    computed: int = 0


class _ModelCall(NamedTuple):
    """A call of the whole model, within which its decoder is called."""

    model: nn.Module
    arguments: Keywords
    undo: contextlib.ExitStack  # This is closed when the call ends.


_model_call: ContextVar[_ModelCall | None] = ContextVar("model_call", default=None)


class ModelPatch:
    """Runs the calls of one model's decoder as trees, and leaves the head and the loss to the model.

    The decoder is where the patch must be, since TRL calls it directly. The whole model's call is only looked at, for
    its labels, and so that its head runs once for each token of the tree.

    Args:
        model: A model of transformers, without any wrapper.
        share_prefixes: As for `FlatModel`.
        is_required: Whether a model that fails the start-up check is refused. Otherwise it runs padded.
    """

    def __init__(self, model: PreTrainedModel, share_prefixes: Sharing = True, *, is_required: bool = True) -> None:
        if model.config.is_encoder_decoder:
            raise PadlessError(f"padless runs decoder-only models, and {type(model).__name__} has an encoder.")
        self.model, self.decoder = model, find_decoder(model)
        self.share_prefixes, self._is_required = share_prefixes, is_required
        self.counts = TokenCounts()
        self._rules: dict[str, PaddingRules] = {}  # By the type of the device on which they were found.
        self._has_failed_check = False
        self._scorer  # noqa: B018 (It refuses a wrong `share_prefixes` now.)

    def __getstate__(self) -> dict[str, object]:
        """A copy is checked anew, since it may go to another device or precision."""
        state = {name: value for name, value in vars(self).items() if name not in ("_scorer", "_backbone")}
        return {**state, "counts": TokenCounts(), "_rules": {}}

    @cached_property
    def _backbone(self) -> DecoderBackbone:
        return DecoderBackbone(self.model, self.decoder)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._backbone, self.share_prefixes)

    def layout_options(self) -> LayoutOptions:
        """Return what the model would do with a call now, with its modules in their present modes."""
        return self._scorer.layout_options()

    @torch.compiler.disable(recursive=False)
    def call(self, function: Callable[..., _Output], /, *args: object, **kwargs: object) -> _Output:
        """Call a function that runs the model, with the patch in place for that call alone."""
        undo = self._install_for_one_call()
        try:
            return function(*args, **kwargs)
        finally:
            release_model(undo)

    @torch.compiler.disable
    def _install_for_one_call(self) -> contextlib.ExitStack:
        patches: list[Patch] = []
        for module in {self.model, self.decoder}:
            patches += [(module, "forward", Interception(module)), (module, HANDLER, self)]
        undo = claim_model(self._backbone.config, is_exclusive=True, is_flat=False)
        undo.enter_context(patched_attributes(*patches))
        return undo

    @torch.compiler.disable(recursive=False)
    def handle(self, module: nn.Module, forward: Forward, args: tuple[object, ...], kwargs: Keywords) -> object:
        """Return the output of a call of the model or of its decoder."""
        if module is not self.decoder:
            undo = self._note_model_call(args, kwargs)
            try:
                return forward(*args, **kwargs)
            finally:
                release_model(undo)
        claim, tree_call, arguments = self._begin_decoder_call(args, kwargs)
        try:
            if tree_call is None:
                return forward(*args, **kwargs)
            assert self._scorer.abilities is not None
            output = tree_call.run(self._backbone, self._scorer.abilities, output_switches(arguments))
        except NotImplementedError as error:
            if tree_call is None:
                raise
            raise self._backbone.refusal(str(error)) from error
        finally:
            release_model(claim)
        return self._finish(tree_call, output, arguments)

    @torch.compiler.disable
    def _note_model_call(self, args: tuple[object, ...], kwargs: Keywords) -> contextlib.ExitStack:
        undo = contextlib.ExitStack()
        arguments = named_arguments(self.model, args, kwargs)
        undo.callback(_model_call.reset, _model_call.set(_ModelCall(self.model, arguments, undo)))
        return undo

    def _enclosing_call(self) -> _ModelCall | None:
        model_call = _model_call.get()
        return model_call if model_call and model_call.model is self.model else None

    @torch.compiler.disable
    def _begin_decoder_call(
        self, args: tuple[object, ...], kwargs: Keywords
    ) -> tuple[contextlib.ExitStack, TreeCall | None, Keywords]:
        """Return the claim on the model, the call's tree unless it is to run as it is, and its arguments."""
        config, arguments = self._backbone.config, named_arguments(self.decoder, args, kwargs)
        tree_call = None
        # A flat pass of `FlatModel`, and the baseline of its check, must reach the stock decoder.
        if not (is_in_flat_pass(config) or uses_cache(arguments) or self._has_failed_check):
            with claim_model(config, is_exclusive=True):
                tree_call = self._plan(arguments)
        return claim_model(config, is_exclusive=tree_call is not None), tree_call, arguments

    def _plan(self, arguments: Keywords) -> TreeCall | None:
        inputs = arguments.get("input_ids")
        inputs = arguments.get("inputs_embeds") if inputs is None else inputs
        if not isinstance(inputs, Tensor) or inputs.is_meta:
            return None
        # The check comes first, since ranks run it together, and only some may have a call that can be shared.
        rules = self._checked_rules(inputs.device)
        if rules is None:
            return None
        padded = fed = computed = inputs.shape[:2].numel()
        tree_call = None
        try:
            call = read_call(self.model, self.decoder, arguments)
            fed = int(call.bounds[-1])
            self._scorer.check_token_ids(call.tokens)
            if self._backbone.adds_noise_by_length():
                raise CannotShare("NEFTune scales its noise by the batch's width")
            if self._backbone.picks_keys:
                raise CannotShare("its attention picks keys, and breaks ties by the batch's width")
            if model_call := self._enclosing_call():
                check_head_reads_real_tokens(self.model, model_call.arguments, call)
            candidate = TreeCall(call, rules.positions_of(call), self.layout_options(), inputs.device)
            if call.is_packed or candidate.layout.real_tokens < padded:
                tree_call, computed = candidate, candidate.layout.real_tokens
        except CannotShare as reason:
            warn_once(f"A call of {type(self.model).__name__} runs padded and shares nothing, since {reason}.")
        self.counts = TokenCounts(*map(sum, zip(self.counts, (padded, fed, computed), strict=True)))
        return tree_call

    def _checked_rules(self, device: torch.device) -> PaddingRules | None:
        """Run the start-up check if it is due. None means that the model has failed it, and runs padded."""
        scorer, headless = self._scorer, self._backbone.headless
        if device.type in self._rules and not scorer.needs_check(headless):
            return self._rules[device.type]
        try:
            abilities = scorer.run_check(headless, device)
            if device.type not in self._rules:
                self._rules[device.type] = check_padding(self._backbone, abilities, scorer.token_multiple, device)
        except PadlessError as refusal:
            if self._is_required:
                raise
            self._has_failed_check = True
            warn_once(f"Padded batches are computed whole. {str(refusal).partition('. Leave out')[0]}.")
            return None
        return self._rules[device.type]

    @torch.compiler.disable
    def _finish(self, tree_call: TreeCall, output: ModelOutput, arguments: Keywords) -> object:
        config = self._backbone.config
        if arguments.get("use_cache") is None and getattr(config, "use_cache", False):
            output = mark_missing_cache(output)
        model_call, head = self._enclosing_call(), self.model.get_output_embeddings()
        if model_call and head is not None and self._scorer.token_multiple == 1:
            head = getattr(head, "_fsdp_wrapped_module", head)
            model_call.undo.enter_context(claim_model(config, is_exclusive=True, is_flat=False))
            head_patch = head, "forward", partial(tree_call.run_head, head.forward)
            model_call.undo.enter_context(patched_attributes(head_patch))
        wants_dict = arguments.get("return_dict")
        if wants_dict is None:
            wants_dict = getattr(self.decoder, "config", config).return_dict
        return output if wants_dict else output.to_tuple()


def patch_of(model: nn.Module) -> ModelPatch | None:
    """Return the patch of a model of transformers, which may be wrapped, or None if it has none."""
    return vars(transformers_model_in(model)).get(HANDLER)


def patch_model(model: nn.Module, share_prefixes: Sharing = True) -> ModelPatch:
    """Patch a model of transformers, which may be wrapped. One that is patched so already keeps its patch."""
    patch = patch_of(model)
    if patch is None or patch.share_prefixes != share_prefixes:
        patch = ModelPatch(transformers_model_in(model), share_prefixes)
    for module in (patch.model, patch.decoder):
        intercept(module, patch)
    return patch


def unpatch_model(model: nn.Module) -> None:
    """Undo `patch_model`. A model that is not patched stays as it is."""
    patch = patch_of(model)
    if patch is not None:
        for module in {patch.model, patch.decoder}:
            stop_intercepting(module)
