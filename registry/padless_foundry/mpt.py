"""`padless_mpt`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llmfoundry.layers_registry import ffns_with_megablocks
from llmfoundry.models.layers.attention import gen_slopes, is_flash_v2_installed
from llmfoundry.models.mpt import ComposerMPTCausalLM
from torch import Tensor, nn

from padless.integrations.composer.models import FlatRowModel
from padless.model.attention.attend import TreeHandle, attend
from padless.model.attention.options import AttentionOptions
from padless.model.backbone import Backbone
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch
from padless.model.runner import FlatRunner, Sharing

_ANY_LENGTH = 1 << 30  # MPT holds the whole row to its `max_seq_len`, which should bound a sequence.


def _attention(
    stock: Callable[..., Any],
    alibi_bias_max: int | None,
    is_flash: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    **given: Any,
) -> tuple[Tensor, Any, Any]:
    """The tree travels in the place of the attention bias, which reaches every layer."""
    handle = given["attn_bias"]
    if not isinstance(handle, TreeHandle):
        return stock(query, key, value, **given)
    heads, window = given["n_heads"], given["sliding_window_size"]
    size = query.shape[-1] // heads
    rules = AttentionOptions(
        scale=given["softmax_scale"] or size**-0.5,
        dropout=given["dropout_p"] if given["training"] else 0.0,
        window=None if window == -1 else window + 1,  # MPT counts the keys before a query's own.
        softcap=given["attn_logit_softcapping"],
        slopes=None if alibi_bias_max is None else gen_slopes(heads, alibi_bias_max, query.device, return_1d=True),
    )
    q, k, v = (each.squeeze(0).unflatten(-1, (-1, size)) for each in (query, key, value))
    # Later layers may reuse these, in the shape that the stock function gives them.
    kept = (key, value) if is_flash else (k.permute(1, 2, 0)[None], v.transpose(0, 1)[None])
    return attend(q, k, v, handle, rules).flatten(1)[None], None, kept


def _tree_as_bias(handle: TreeHandle, **unused: Any) -> tuple[TreeHandle, None]:
    return handle, None


def _embed_or_unembed(
    embedding: nn.Module, head: Callable[[Tensor], Tensor], x: Tensor, unembed: bool = False
) -> Tensor:
    """With tied weights, the embedding is also the head."""
    return head(x) if unembed else type(embedding).forward(embedding, x)


class MptBackbone(Backbone):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self._decoder, attention = inner.transformer, inner.config.attn_config
        self._layers = [each for each in inner.modules() if hasattr(each, "attn_fn")]
        self.longest_sequence = inner.config.max_seq_len
        for layer in self._layers:
            is_flash = layer.attn_impl == "flash"
            has_alibi = attention["alibi"] and not (is_flash and layer.nope)
            layer.attn_fn = partial(
                _attention, layer.attn_fn, attention["alibi_bias_max"] if has_alibi else None, is_flash
            )

    def patches(self, inputs: FlatInputs) -> list[Patch]:
        if self.inner.config.ffn_config["ffn_type"] in ffns_with_megablocks:
            raise self.refusal("the balancing loss of MegaBlocks is not supported")
        if any((layer.attn_temperature_tuning or {}).get("attn_scale") for layer in self._layers):
            raise self.refusal("temperature tuning takes its positions from the row")
        return [
            (self._decoder, "_attn_bias", partial(_tree_as_bias, inputs.handle)),
            (self._decoder, "attn_uses_sequence_id", False),
            (self._decoder.config, "max_seq_len", _ANY_LENGTH),
        ]

    def arguments(self, inputs: FlatInputs) -> dict[str, Any]:
        return {"input_ids": inputs.input_ids, "position_ids": inputs.position_ids, "use_cache": False}

    def call_unchanged(self, model: nn.Module, input_ids: Tensor, *, is_fused: bool) -> Tensor:
        return model(input_ids=input_ids, use_cache=False).logits

    def head_forward(self) -> Callable[[Tensor], Tensor]:
        own = self.head().forward
        return own if self.inner.lm_head is not None else partial(own, unembed=True)

    def replace_head(self, replacement: Callable[[Tensor], Tensor]) -> Patch:
        if self.inner.lm_head is not None:
            return super().replace_head(replacement)
        return self.head(), "forward", partial(_embed_or_unembed, self.head(), replacement)

    def _neutral_logit_settings(self) -> dict[str, Any]:
        # Given any number, MPT scales its logits in place, which Composer's backward hooks do not allow.
        return {**super()._neutral_logit_settings(), "logit_scale": None}

    def has_plain_head(self) -> bool:
        return self.inner.lm_head is None or super().has_plain_head()

    def why_not_share(self, is_training: bool, *, minds_dropout: bool = True) -> str | None:
        if self._decoder.rope and self._decoder.rope_impl == "dail":
            return "`rope_impl: dail` takes its positions from the row"
        return super().why_not_share(is_training, minds_dropout=minds_dropout)


class PadlessMPT(FlatRowModel, ComposerMPTCausalLM):
    def __init__(self, tokenizer: Any = None, share_prefixes: Sharing = True, **keys: Any) -> None:
        if not is_flash_v2_installed():
            # The stock defaults need flash-attn, and matter here only for padded batches.
            attention = {**(keys.get("attn_config") or {}), "attn_impl": "torch"}
            keys.update(attn_config=attention, loss_fn="torch_crossentropy")
        super().__init__(tokenizer, **keys)
        self.take_flat_rows(share_prefixes)

    def make_runner(self, inner: Any, share_prefixes: Sharing) -> FlatRunner:
        return FlatRunner(MptBackbone(inner), share_prefixes)
