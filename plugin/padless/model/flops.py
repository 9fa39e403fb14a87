"""The arithmetic that a batch calls for, by its real lengths."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from padless.batching.flat import BOUNDS, is_flat
from padless.model.hugging_face.modules import text_modules
from padless.util.labels import IGNORED

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


class Flops:
    """Counted as Foundry counts MPT's: two for each weight and token, full attention, and three times that in all."""

    def __init__(self, inner: Any, head: nn.Module) -> None:
        config = inner.config.get_text_config()
        tables = {id(each.weight) for each in inner.modules() if isinstance(each, nn.Embedding)} | {id(head.weight)}
        used = {id(each) for module in text_modules(inner) for each in module.parameters(recurse=False)}
        experts = next(filter(None, (getattr(config, name, None) for name in _EXPERT_COUNTS)), None)
        active = config.num_experts_per_tok / experts if experts else 1
        named = [(name, each) for name, each in inner.named_parameters() if id(each) in used and id(each) not in tables]
        self._body = sum(each.numel() * (active if ".experts." in name else 1) for name, each in named)
        self._head = head.weight.numel()
        width = getattr(config, "d_model", None) or config.hidden_size
        if getattr(config, "head_dim", None):
            width = config.head_dim * config.num_attention_heads
        self._attention = (getattr(config, "n_layers", None) or config.num_hidden_layers) * width

    def __call__(self, batch: Mapping[str, Any]) -> int:
        if is_flat(batch):
            lengths = batch[BOUNDS].diff().tolist()
        elif "attention_mask" in batch:
            lengths = batch["attention_mask"].sum(1).tolist()
        else:
            lengths = [len(row) for row in batch["input_ids"]]
        targets = int((batch["labels"] != IGNORED).sum()) if "labels" in batch else sum(lengths)
        squares = sum(length * length for length in lengths)
        return int(6 * (self._body * sum(lengths) + self._head * targets + 2 * self._attention * squares))
