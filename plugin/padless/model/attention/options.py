"""What a model asks of attention, and what a kernel offers."""

from typing import NamedTuple, Protocol

from torch import Tensor

from padless.batching.tree import Tree

Gradients = tuple[Tensor, Tensor, Tensor]  # The gradients of the queries, the keys and the values.


class AttentionOptions(NamedTuple):
    """How a layer scores its keys, and which of the earlier keys a query sees."""

    scale: float
    dropout: float = 0.0
    window: int | None = None  # A query sees this many keys, its own among them.
    chunk: int | None = None  # Positions are cut into chunks of this size, and a query sees only its own chunk.
    softcap: float | None = None
    slopes: Tensor | None = None  # ALiBi's slopes, one for each head.


class KernelCall(NamedTuple):
    """The arguments of a kernel. Tensors are `[tokens, heads, size]`, and keys and values may have fewer heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    tree: Tree
    options: AttentionOptions
    seed: int  # With this seed, the backward pass draws the dropout of the forward pass again.


class Kernel(Protocol):
    """One implementation of both passes of causal attention over a tree.

    Throughout this package, `lse` is the log-sum-exp of each query's scores, as `[heads, tokens]` and in fp32 at
    least. A kernel must serve any tree, and keys with fewer heads. `ByNode` does that for any fused operator.
    """

    name: str

    def supports(self, query: Tensor, options: AttentionOptions) -> bool:
        """Tell whether the kernel can run with these options, on the query's device, dtype and head size.

        Each pass asks again, and `verify` asks with a query of one token.
        """

    def forward(self, call: KernelCall) -> tuple[Tensor, Tensor]:
        """Return the output and the `lse`."""

    def backward(self, call: KernelCall, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
        """Return the gradients of the inputs, given the output's. A query's weights are `exp(score - lse)`.

        `output` and `lse` may include attention sinks, so use them as they are given.
        """
