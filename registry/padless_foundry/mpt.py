"""`padless_mpt`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from llmfoundry.layers_registry import ffns_with_megablocks
from llmfoundry.models.layers.attention import gen_slopes, is_flash_v2_installed
from llmfoundry.models.mpt import ComposerMPTCausalLM, MPTForCausalLM
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from padless.integrations.composer.models import FlatRowModel
from padless.model.attention.attend import TreeHandle, attend
from padless.model.attention.options import AttentionOptions
from padless.model.backbone import Backbone
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch
from padless.model.scorer import Sharing
from padless_foundry.causal_lm import YamlValue

_ANY_LENGTH = 1 << 30  # MPT holds the whole row to its `max_seq_len`, which should bound a sequence.

_Setting: TypeAlias = Any  # One of the keyword arguments that MPT gives its attention function.
# The attention's output, its weights, and the keys and values that a later layer may reuse.
_AttentionResult = tuple[Tensor, Tensor | None, tuple[Tensor, Tensor] | None]


def _attention(
    stock_attention: Callable[..., _AttentionResult],
    alibi_bias_max: int | None,
    is_flash: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    **settings: _Setting,
) -> _AttentionResult:
    """Attend over the tree, which travels in the place of the attention bias, since that reaches every layer."""
    handle = settings["attn_bias"]
    if not isinstance(handle, TreeHandle):
        return stock_attention(query, key, value, **settings)
    heads, window = settings["n_heads"], settings["sliding_window_size"]
    head_size = query.shape[-1] // heads
    options = AttentionOptions(
        scale=settings["softmax_scale"] or head_size**-0.5,
        dropout=settings["dropout_p"] if settings["training"] else 0.0,
        window=None if window == -1 else window + 1,  # MPT counts the keys before a query's own.
        softcap=settings["attn_logit_softcapping"],
        slopes=None if alibi_bias_max is None else gen_slopes(heads, alibi_bias_max, query.device, return_1d=True),
    )
    q, k, v = (tensor.squeeze(0).unflatten(-1, (-1, head_size)) for tensor in (query, key, value))
    # Later layers may reuse these, in the shape that the stock function gives them.
    reusable = (key, value) if is_flash else (k.permute(1, 2, 0)[None], v.transpose(0, 1)[None])
    return attend(q, k, v, handle, options).flatten(1)[None], None, reusable


def _tree_as_bias(handle: TreeHandle, **unused: object) -> tuple[TreeHandle, None]:
    return handle, None


def _embed_or_unembed(
    embedding: nn.Module, head: Callable[[Tensor], Tensor], inputs: Tensor, unembed: bool = False
) -> Tensor:
    """With tied weights, the embedding is also the head."""
    return head(inputs) if unembed else type(embedding).forward(embedding, inputs)


class MptBackbone(Backbone):
    """The backbone of Foundry's MPT. It wraps each layer's attention function for good, and padded batches pass."""

    def __init__(self, inner: MPTForCausalLM) -> None:
        super().__init__(inner)
        self._decoder = inner.transformer
        self._attentions = [module for module in inner.modules() if hasattr(module, "attn_fn")]
        self.longest_sequence = inner.config.max_seq_len
        attn_config = inner.config.attn_config
        for attention in self._attentions:
            is_flash = attention.attn_impl == "flash"
            has_alibi = attn_config["alibi"] and not (is_flash and attention.nope)
            alibi_bias_max = attn_config["alibi_bias_max"] if has_alibi else None
            attention.attn_fn = partial(_attention, attention.attn_fn, alibi_bias_max, is_flash)

    def patches(self, inputs: FlatInputs) -> list[Patch]:
        if self.inner.config.ffn_config["ffn_type"] in ffns_with_megablocks:
            raise self.refusal("the balancing loss of MegaBlocks is not supported")
        if any((attention.attn_temperature_tuning or {}).get("attn_scale") for attention in self._attentions):
            raise self.refusal("temperature tuning takes its positions from the row")
        return [
            (self._decoder, "_attn_bias", partial(_tree_as_bias, inputs.handle)),
            (self._decoder, "attn_uses_sequence_id", False),
            (self._decoder.config, "max_seq_len", _ANY_LENGTH),
        ]

    def arguments(self, inputs: FlatInputs) -> dict[str, object]:
        return {"input_ids": inputs.input_ids, "position_ids": inputs.position_ids, "use_cache": False}

    def call_unchanged(self, model: nn.Module, input_ids: Tensor, *, is_fused: bool) -> Tensor:
        return model(input_ids=input_ids, use_cache=False).logits

    @property
    def _is_head_tied(self) -> bool:
        return self.inner.lm_head is None

    def head_forward(self) -> Callable[[Tensor], Tensor]:
        forward = self.head().forward
        return partial(forward, unembed=True) if self._is_head_tied else forward

    def replace_head(self, replacement: Callable[[Tensor], Tensor]) -> Patch:
        if self._is_head_tied:
            return self.head(), "forward", partial(_embed_or_unembed, self.head(), replacement)
        return super().replace_head(replacement)

    def _neutral_logit_settings(self) -> dict[str, float | None]:
        # Given any number, MPT scales its logits in place, which Composer's backward hooks do not allow.
        return {**super()._neutral_logit_settings(), "logit_scale": None}

    def has_plain_head(self) -> bool:
        return self._is_head_tied or super().has_plain_head()

    def why_never_share(self) -> str | None:
        if self._decoder.rope and self._decoder.rope_impl == "dail":
            return "`rope_impl: dail` takes its positions from the row"
        return None


class PadlessMPT(FlatRowModel, ComposerMPTCausalLM):
    """Foundry's `mpt_causal_lm` for flat rows. It takes the same keys, and `share_prefixes`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None = None,
        share_prefixes: Sharing = True,
        objective: str | None = None,
        **keys: YamlValue,
    ) -> None:
        if not is_flash_v2_installed():
            # The stock defaults need flash-attn, and matter here only for padded batches.
            attn_config = {**(keys.get("attn_config") or {}), "attn_impl": "torch"}
            keys.update(attn_config=attn_config, loss_fn="torch_crossentropy")
        super().__init__(tokenizer, **keys)
        self.set_up_scorer(share_prefixes, objective)

    def make_backbone(self, inner: MPTForCausalLM) -> Backbone:
        return MptBackbone(inner)
