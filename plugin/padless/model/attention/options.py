"""What a model asks of attention, and what a kernel offers."""

from typing import NamedTuple, Protocol

from torch import Tensor

from padless.batching.tree import Tree


class AttentionOptions(NamedTuple):
    scale: float
    dropout: float = 0.0
    window: int | None = None  # A query sees this many keys, its own among them.
    chunk: int | None = None  # A query sees only the keys in its own stretch of this many positions.
    softcap: float | None = None
    slopes: Tensor | None = None  # ALiBi's, one for each head.


class Call(NamedTuple):
    """Tensors are `[tokens, heads, size]`. Keys and values may have fewer heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    tree: Tree
    rules: AttentionOptions
    seed: int  # Of dropout, which the backward pass draws again.


class Kernel(Protocol):
    name: str

    def suits(self, query: Tensor, rules: AttentionOptions) -> bool: ...

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of each query's scores as `[heads, tokens]`."""

    def backward(self, call: Call, output: Tensor, log_sum_exp: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of queries, keys and values. A query's weights are `exp(score - log_sum_exp)`."""
