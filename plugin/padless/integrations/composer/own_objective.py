"""What Composer logs of an objective of the user's own."""

import torch
from composer.utils import dist
from torch import Tensor
from torchmetrics import Metric

from padless.batching.flat import Batch
from padless.batching.metadata import METADATA, BatchMetadata
from padless.model.objective import FlatOutput
from padless.util.errors import PadlessError

_LOSS = "total"  # Composer trains on this entry of a dict of losses, and only logs the others.


class Figures:
    """Hands Composer the objective's single numbers beside its loss, scaled alike, so that it logs each one's sum."""

    def __init__(self) -> None:
        self._names: list[str] | None = None

    def beside_loss(self, output: FlatOutput, batch: Batch) -> dict[str, Tensor]:
        """Return the loss and the figures by name. All ranks make their first call together."""
        assert output.loss is not None
        figures = {name: value for name, value in (output.objective_outputs or {}).items() if not value.ndim}
        if self._names is None:  # Composer sums each name over the ranks, and one with only filler may know of none.
            self._names = sorted({name for names in dist.all_gather_object(list(figures)) for name in names})
        for name in figures:
            if name == _LOSS or name not in self._names:
                raise PadlessError(
                    f"The objective's figure `{name}` cannot be logged. Return the same names for every microbatch, "
                    f"and not `{_LOSS}`, which is Composer's name for the loss."
                )
        metadata: BatchMetadata | None = batch.get(METADATA)
        scale, zero = metadata.loss_scale if metadata else 1.0, output.loss.new_zeros(())
        return {_LOSS: output.loss, **{name: figures.get(name, zero) * scale for name in self._names}}


class ObjectiveLoss(Metric):
    """The mean of an evaluation's losses. Each batch weighs as its targets do, or its groups if those are whole."""

    total: Tensor
    terms: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("total", "terms"):
            self.add_state(name, torch.tensor(0.0), "sum")

    def update(self, loss: Tensor, metadata: BatchMetadata) -> None:
        self.total += loss.detach().to(self.device) * (metadata.step_loss_terms / metadata.loss_scale)
        self.terms += metadata.loss_terms

    def compute(self) -> Tensor:
        return self.total / self.terms
