"""Counting the floating-point operations that a batch calls for, by its real lengths."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn

from padless.batching.flat import BOUNDS, is_flat
from padless.model.hugging_face.modules import text_modules
from padless.util.labels import IGNORED

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


class Flops:
    """Counts a training step's operations as Foundry counts MPT's.

    The forward pass takes two for each weight and token, plus full attention. Both passes take three times that.
    """

    def __init__(self, inner: "PreTrainedModel", head: nn.Module) -> None:
        config = inner.config.get_text_config()
        head_weight = head.weight
        assert isinstance(head_weight, Tensor)
        self._body_weights = _count_body_weights(inner, head_weight, _active_share_of_experts(config))
        self._head_weights = head_weight.numel()
        layers = getattr(config, "n_layers", None) or config.num_hidden_layers
        layer_configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * layers
        self._attention_width = sum(map(_attention_width, layer_configs))

    def __call__(self, batch: Mapping[str, Tensor]) -> int:
        """Return the operations of both passes over a flat or a padded batch."""
        lengths = _sequence_lengths(batch)
        tokens = sum(lengths)
        targets = int((batch["labels"] != IGNORED).sum()) if "labels" in batch else tokens
        scores = sum(length * length for length in lengths)
        multiply_adds = self._body_weights * tokens + self._head_weights * targets + 2 * self._attention_width * scores
        return int(6 * multiply_adds)


def _active_share_of_experts(config: "PretrainedConfig") -> float:
    """Return the share of a layer's experts that one token goes through."""
    for name in _EXPERT_COUNTS:
        if expert_count := getattr(config, name, None):
            return config.num_experts_per_tok / expert_count
    return 1


def _count_body_weights(model: nn.Module, head_weight: Tensor, active_share: float) -> float:
    """Count the weights that each token of text is multiplied by. Embeddings and the head are not among them."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    reached_by_text = {id(weight) for module in text_modules(model) for weight in module.parameters(recurse=False)}
    in_body = reached_by_text - embeddings - {id(head_weight)}
    counts = []
    for name, weight in model.named_parameters():
        if id(weight) in in_body:
            share = active_share if ".experts." in name else 1
            counts.append(weight.numel() * share)
    return sum(counts)


def _attention_width(config: "PretrainedConfig") -> int:
    """Return the size of one layer's attention heads together."""
    if getattr(config, "head_dim", None):
        return config.head_dim * config.num_attention_heads
    return getattr(config, "d_model", None) or config.hidden_size


def _sequence_lengths(batch: Mapping[str, Tensor]) -> list[int]:
    if is_flat(batch):
        return batch[BOUNDS].diff().tolist()
    if "attention_mask" in batch:
        return batch["attention_mask"].sum(1).tolist()
    return [len(row) for row in batch["input_ids"]]
