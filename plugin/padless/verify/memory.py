"""Measuring the most memory that tensors take during some work."""

import weakref
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Call `work`, and return the most bytes that tensors took meanwhile, beyond what they took before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        bytes_before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - bytes_before
    with _StorageCounter() as counter:
        work()
    return counter.peak_bytes


class _StorageCounter(TorchDispatchMode):
    """Counts the bytes of each storage that an operator makes, until it is freed.

    torch keeps no such count on CPU, and the process's own size hides what its allocator has kept.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._live_bytes = 0

    def __torch_dispatch__(
        self,
        operator: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = operator(*args, **(kwargs or {}))
        input_storages = _storages_by_address((args, kwargs))
        for address, storage in _storages_by_address(result).items():
            if address not in input_storages:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, byte_count: int) -> None:
        self._live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _storages_by_address(nested_values: object) -> dict[int, torch.UntypedStorage]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(nested_values) if isinstance(leaf, torch.Tensor)]
    return {storage.data_ptr(): storage for storage in storages}
