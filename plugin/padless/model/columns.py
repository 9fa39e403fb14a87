"""The columns of a microbatch, as an objective reads them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from padless.model.device import to_device
from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue

_LARGEST_EXACT_IN_FP32 = 1 << 24


class _MissingColumn(PadlessError, KeyError):
    """It is a `KeyError` too, so that `in` and `get` work."""

    __str__ = PadlessError.__str__


class Columns(Mapping[str, JsonValue]):
    """Maps a column's name to its values: a tensor of numbers, or else a list. Filler has every column, empty.

    Args:
        by_sequence: For each sequence, its values by name.
        device: Where the tensors go.
        target_count: For columns with a value for each target, the number of those.
    """

    def __init__(
        self, by_sequence: Sequence[Mapping[str, JsonValue]], device: torch.device, target_count: int | None = None
    ) -> None:
        self._by_sequence, self._device, self._target_count = by_sequence, device, target_count

    def __iter__(self) -> Iterator[str]:
        names = self._by_sequence[0] if self._by_sequence else ()
        return (name for name in names if all(name in columns for columns in self._by_sequence))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> JsonValue:
        is_for_targets = self._target_count is not None
        if not all(name in columns for columns in self._by_sequence):
            shape = (
                "a list of numbers for each completion" if is_for_targets else "a value for the row or each completion"
            )
            raise _MissingColumn(
                f"The objective reads `{'token_' * is_for_targets}columns[{name!r}]`, which not every row has. List "
                f"`{name}` under the dataset's `columns`, and give every row {shape}."
            )
        values = [columns[name] for columns in self._by_sequence]
        if is_for_targets:
            values = [value for sequence_values in values for value in sequence_values]
            if len(values) != self._target_count:
                raise PadlessError(f"The batch's labels were changed, so `{name}` no longer lines up with its targets.")
        return self._as_tensor(values) if all(isinstance(value, int | float) for value in values) else values

    def _as_tensor(self, numbers: list[float]) -> Tensor:
        """Whole numbers are floats too, or else the type of a reward would depend on the rows of the microbatch."""
        dtype: type = np.float32
        if numbers and all(isinstance(number, bool) for number in numbers):
            dtype = np.bool_
        elif all(isinstance(number, int) and abs(number) < 1 << 63 for number in numbers):
            dtype = np.int64 if max(map(abs, numbers), default=0) > _LARGEST_EXACT_IN_FP32 else dtype
        return to_device(np.array(numbers, dtype), self._device)
