"""The little that ranks need to tell each other."""

import contextlib
import itertools
import time
from collections.abc import Iterator

import torch
from torch import distributed

from padless.util.errors import PadlessError

_meetings = itertools.count()


def has_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def highest_on_any_rank(values: list[int]) -> list[int]:
    if not has_peers():
        return values
    from composer.utils import get_device

    tensor = torch.tensor(values)
    if distributed.get_backend() != "gloo":
        tensor = get_device().tensor_to_device(tensor)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return tensor.tolist()


@contextlib.contextmanager
def all_finish_together() -> Iterator[None]:
    """Wait for the slowest rank, for as long as it takes, and fail if any has failed.

    A barrier would time out while another node is still tokenising, so this polls the rendezvous store.
    """
    if not has_peers():
        yield
        return
    store = distributed.distributed_c10d._get_default_store()
    name = f"padless/{next(_meetings)}"
    arrived, failure, heard = f"{name}/arrived", f"{name}/failure", f"{name}/heard"
    try:
        yield
    except Exception as error:
        if distributed.get_rank() != 0:
            # The launcher shows only what rank 0 prints, and stops it as soon as another rank exits.
            store.set(failure, f"Rank {distributed.get_rank()}: {error}")
            deadline = time.monotonic() + 20
            with contextlib.suppress(RuntimeError):
                while not store.check([heard]) and time.monotonic() < deadline:
                    time.sleep(0.1)
                time.sleep(2)
        raise
    store.add(arrived, 1)
    while store.add(arrived, 0) < distributed.get_world_size():
        if store.check([failure]):
            store.set(heard, "")
            raise PadlessError(store.get(failure).decode())
        time.sleep(0.05)
