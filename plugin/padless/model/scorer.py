"""From a flat batch to its `Scores`, with every shortcut that is exact for the model."""

from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from padless.batching.flat import Batch
from padless.batching.layout import HostCopy, Layout, LayoutOptions
from padless.batching.metadata import METADATA
from padless.model.adapters import ModuleWatch
from padless.model.backbone import Backbone
from padless.model.check import Abilities, check
from padless.model.device import to_device
from padless.model.flat_pass import PassOutput, run_pass
from padless.model.heads import ChunkedLossHead, Head, LogitsHead, LossOptions, WholeLossHead
from padless.model.inputs import FlatInputs, Targets, host_copy_of, metadata_of, targets_of
from padless.model.patching import other_checkpoints, wrap_torch_checkpoints
from padless.model.precision import FP8_TOKEN_MULTIPLE, has_fp8_layers
from padless.model.scores import Needs, Scores
from padless.model.threads import claim_model, release_model
from padless.util.errors import PadlessError, warn_once
from padless.util.labels import IGNORED

Sharing = bool | Literal["always"]
_Output = TypeVar("_Output")


class _PreparedPass(NamedTuple):
    host_copy: HostCopy
    inputs: FlatInputs
    targets: Targets | None
    head: Head


class Scorer:
    """Scores flat batches with one model, and knows from the start-up check which shortcuts that model allows.

    `FlatModel` and Composer's wrappers each hold one. They pass it their model at each call, since FSDP may wrap that
    later.
    """

    def __init__(self, backbone: Backbone, share_prefixes: Sharing) -> None:
        if not isinstance(share_prefixes, bool) and share_prefixes != "always":
            raise PadlessError(f"`share_prefixes` is true, false or always, not {share_prefixes!r}.")
        self.backbone, self._share_prefixes = backbone, share_prefixes
        self.abilities: Abilities | None = None  # Known once the start-up check has run.
        self.token_multiple = 1
        self.may_train = True  # Otherwise the start-up check needs no backward pass.
        self._watch = ModuleWatch(backbone.inner)
        self._checked_states: set[Hashable] = set()  # The states of the adapters in which the check has passed.
        wrap_torch_checkpoints()

    def needs_check(self, model: nn.Module) -> bool:
        """Tell whether the start-up check has yet to see the model, with its present modules and adapters."""
        self._follow_modules()
        return self.abilities is None or self._state_of(model) not in self._checked_states

    def _state_of(self, model: nn.Module) -> Hashable:
        # An adapter of virtual tokens lives in PEFT's wrapper, outside the modules that are watched.
        return type(model).__name__, str(vars(model).get("active_adapter")), self._watch.adapter_state()

    def _follow_modules(self) -> None:
        if self._watch.has_changed():
            self.backbone.find_modules()
            self._watch = ModuleWatch(self.backbone.inner)
            self._checked_states.clear()

    def run_check(self, model: nn.Module, device: torch.device) -> Abilities:
        """All ranks call this together, once the model is on its device, sharded and in its precision."""
        with claim_model(self.backbone.config, is_exclusive=True):
            return self._run_check(model, device)

    def _run_check(self, model: nn.Module, device: torch.device) -> Abilities:
        self._follow_modules()
        state = self._state_of(model)
        self._checked_states.discard(state)
        # A loop may switch adapters at each step. So each state is checked once, and only what suits all is used.
        earlier = self.abilities if self._checked_states else None
        if earlier is None:
            self.backbone.undo_fall_back()
        if has_fp8_layers(model):
            self.token_multiple = FP8_TOKEN_MULTIPLE
        self.backbone.checkpoint_patches = []
        try:
            self.abilities = check(self.backbone, model, device, self.token_multiple, checks_gradients=self.may_train)
        except BaseException:
            self._checked_states.clear()  # A check that fails leaves the backbone as it last tried it.
            raise
        if earlier is not None:
            self.abilities = self.abilities._replace(
                shares_prefixes=self.abilities.shares_prefixes and earlier.shares_prefixes,
                why_not_chunk=self.abilities.why_not_chunk or earlier.why_not_chunk,
                faulty_kernels=self.abilities.faulty_kernels | earlier.faulty_kernels,
                scans_with_bounds=self.abilities.scans_with_bounds & earlier.scans_with_bounds,
            )
        self._checked_states.add(state)
        self.backbone.checkpoint_patches = other_checkpoints(model)
        if self.abilities.why_not_chunk:
            warn_once(f"The logits of all targets are held at once, since {self.abilities.why_not_chunk}.")
        return self.abilities

    def layout_options(self) -> LayoutOptions:
        """Return what the model would do with a flat row now, with its modules in their present modes."""
        self._follow_modules()
        return self._layout_options()

    def _layout_options(self) -> LayoutOptions:
        backbone = self.backbone
        obstacle = self._why_not_share() if self._share_prefixes else None
        # A classifier reads a sequence's last token, a router's loss counts every token, and some rotary frequencies
        # go by a sequence's length.
        needs_whole_sequences = not backbone.predicts_tokens or backbone.has_router_loss or backbone.longest_sharing
        return LayoutOptions(
            shares_prefixes=bool(self._share_prefixes) and not obstacle,
            token_multiple=self.token_multiple,
            longest_sharing=backbone.longest_sharing,
            skips_unlabelled_ends=not needs_whole_sequences,
            unfolds_paths=backbone.unfolds_paths,
            obstacle=obstacle,
        )

    def _why_not_share(self) -> str | None:
        if reason := self.backbone.why_never_share():
            return reason
        if self.abilities and not self.abilities.shares_prefixes:
            return "the start-up check found that it changes this model's results"
        return self.backbone.why_not_share_now(minds_dropout=self._share_prefixes != "always")

    @torch.compiler.disable(recursive=False)
    def score(
        self,
        model: nn.Module,
        batch: Batch,
        device: torch.device,
        needs: Needs,
        *,
        keeps_logits: bool = False,
        temperature: float = 1.0,
    ) -> Scores:
        """Run one pass. It runs the start-up check first, unless that has seen the model as it is now.

        Args:
            model: The backbone's model, in whatever wraps it now.
            batch: A flat microbatch.
            device: Where the model computes.
            needs: What is to be computed with a gradient.
            keeps_logits: Whether the logits of all targets are wanted, in which case they are not chunked.
            temperature: What the logits are divided by, before the softmax.
        """
        claim = claim_model(self.backbone.config, is_exclusive=True)
        try:
            prepared = self._prepare(model, batch, device, needs, keeps_logits, temperature)
            output = run_pass(self.backbone, model, prepared.inputs, prepared.head, prepared.head.patches)
        except NotImplementedError as error:
            raise self.backbone.refusal(str(error)) from error
        except (IndexError, RuntimeError):
            self.check_ids_on_host(batch)  # The batch may have been edited since the loader made its copy.
            raise
        finally:
            release_model(claim)
        return self._scores(batch, device, needs, prepared, output)

    @torch.compiler.disable(recursive=False)
    def call_unpatched(self, function: Callable[..., _Output], /, *args: object, **kwargs: object) -> _Output:
        """Call a function that runs the model in its own way, as for a padded batch, with no flat pass meanwhile."""
        claim = claim_model(self.backbone.config, is_exclusive=False)
        try:
            return function(*args, **kwargs)
        finally:
            release_model(claim)

    @torch.compiler.disable
    def _prepare(
        self, model: nn.Module, batch: Batch, device: torch.device, needs: Needs, keeps_logits: bool, temperature: float
    ) -> _PreparedPass:
        abilities = self.run_check(model, device) if self.needs_check(model) else self.abilities
        assert abilities is not None
        options = self._layout_options()
        host_copy = host_copy_of(batch, options)
        self.check_token_ids(host_copy.tokens)
        if METADATA not in batch:  # It was made by hand, and has just been read for its copy.
            self.check_ids_on_host(batch)
        layout = host_copy.layout(options)
        if host_copy.must_be_shared and (options.unfolds_paths or not options.shares_prefixes):
            warn_once(
                "A microbatch was made for a model that shares prefixes in every layer, and this one does not, so it "
                "takes more memory than its budget. "
                "Give `Steps` this `model`, or `share_prefixes=False`."
            )
        inputs = FlatInputs(batch["input_ids"], layout, device)
        abilities.choose_kernels(inputs)
        targets = targets_of(batch, layout, device)
        loss_options = LossOptions(needs == "sum", needs == "logprobs+entropy", temperature)
        head: Head
        if needs == "score":
            head = LogitsHead(self.backbone, to_device(self._scored_tokens(host_copy, layout), device))
        elif targets is None:
            head = LogitsHead(self.backbone, to_device(layout.computed_index, device))
        elif keeps_logits or abilities.why_not_chunk:
            head = WholeLossHead(self.backbone, targets, loss_options)
        else:
            head = ChunkedLossHead(self.backbone, targets, loss_options)
        return _PreparedPass(host_copy, inputs, targets, head)

    def check_token_ids(self, ids: np.ndarray) -> None:
        """Refuse an id that the model has no embedding for. On a GPU it would fail without naming a cause."""
        # The module knows its size even where FSDP has flattened its weight, and PEFT may have wrapped it.
        modules = self.backbone.inner.get_input_embeddings().modules()
        size = max((module.num_embeddings for module in modules if isinstance(module, nn.Embedding)), default=None)
        largest = ids.max(initial=0)
        if size is not None and largest >= size:
            raise PadlessError(
                f"The batch has the token id {largest}, but the model has only {size} embeddings. Use the model's own "
                "tokenizer or, if you added tokens, call `model.resize_token_embeddings(len(tokenizer))` first."
            )

    @torch.compiler.disable
    def check_ids_on_host(self, batch: Batch) -> None:
        """Check a batch's tokens and labels, if they are on the host. To read them from a device would wait for it."""
        for name in ("input_ids", "labels"):
            ids = batch.get(name)
            if not isinstance(ids, torch.Tensor) or not ids.is_cpu or ids.is_floating_point():
                continue
            values = ids.numpy()
            self.check_token_ids(values)
            smallest = values.min(initial=0, where=values != IGNORED if name == "labels" else True)
            if smallest < 0:
                raise PadlessError(
                    f"The batch's `{name}` has {smallest}, which is no token id. Only a label may be {IGNORED}, and no "
                    "other negative number."
                )

    def _scored_tokens(self, host_copy: HostCopy, layout: Layout) -> np.ndarray:
        """Find where transformers scores each sequence: at its last token that is not the pad token."""
        fed_index, starts = np.arange(len(host_copy.tokens)), host_copy.bounds[:-1]
        pad_token = getattr(self.backbone.config, "pad_token_id", None)
        if pad_token is not None:
            fed_index[host_copy.tokens == pad_token] = 0
        last_tokens = np.maximum(np.maximum.reduceat(fed_index, starts), starts)
        return layout.computed_index[last_tokens]

    @torch.compiler.disable
    def _scores(
        self, batch: Batch, device: torch.device, needs: Needs, prepared: _PreparedPass, output: PassOutput
    ) -> Scores:
        router_loss = None
        if output.router_loss is not None and prepared.targets is not None:
            weight = 0.0 if prepared.targets.is_placeholder else self.backbone.router_loss_weight()
            router_loss = weight * output.router_loss
        return Scores(
            needs,
            prepared.head.read(output.from_head),
            targets=prepared.targets,
            metadata=metadata_of(batch, prepared.host_copy),
            host_copy=prepared.host_copy,
            device=device,
            computed_tokens=prepared.inputs.layout.real_tokens,
            router_loss=router_loss,
            regulariser=output.regulariser,
        )
