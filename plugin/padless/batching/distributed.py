"""The little that ranks need to tell each other."""

import contextlib
import datetime
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import distributed

from padless.util.errors import PadlessError, log

_FOR_EVER = datetime.timedelta(days=20)  # Near the most that the store's clock takes.
_TIME_TO_BE_HEARD = datetime.timedelta(seconds=20)

_meetings = itertools.count()


def rank_and_world_size() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def has_peers() -> bool:
    return rank_and_world_size()[1] > 1


def reduce_over_ranks(values: list[int], operation: str) -> list[int]:
    """`operation` is `MAX` or `SUM`."""
    if not has_peers():
        return values
    tensor = torch.tensor(values, device="cpu")
    if "cpu:" not in distributed.get_backend_config():
        tensor = tensor.to(torch.accelerator.current_accelerator())
    distributed.all_reduce(tensor, getattr(distributed.ReduceOp, operation))
    return tensor.tolist()


def gather_objects(value: Any) -> list[Any]:
    values = [value] * rank_and_world_size()[1]
    if has_peers():
        distributed.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def all_finish_together() -> Iterator[None]:
    """Wait for the slowest rank, for as long as it takes, and fail if any has failed.

    A barrier would time out while another node is still tokenising, so ranks meet in the rendezvous store.
    """
    rank, world_size = rank_and_world_size()
    if world_size == 1:
        yield
        return
    store = distributed.distributed_c10d._get_default_store()
    name = f"padless/{next(_meetings)}"
    arrived, failure, heard = f"{name}/arrived", f"{name}/failure", f"{name}/heard"
    try:
        yield
    except Exception as error:
        with contextlib.suppress(RuntimeError):  # Rank 0 holds the store, and may be gone.
            store.set(failure, f"Rank {rank}: {error}")
            if rank:  # The launcher shows only what rank 0 prints, and stops it as soon as another rank exits.
                store.wait([heard], _TIME_TO_BE_HEARD)
        raise
    if store.add(arrived, 1) == world_size:
        store.set(failure, "")
    if message := _wait_for(store, failure):
        if rank == 0:
            log.error("%s: %s", PadlessError.__name__, message)
            store.set(heard, "")
        raise PadlessError(message)


def _wait_for(store: Any, key: str) -> str:
    """In a thread, since signals such as Ctrl-C do not interrupt the store's own wait."""
    result: Future[str] = Future()

    def wait() -> None:
        try:
            store.wait([key], _FOR_EVER)
            result.set_result(store.get(key).decode())
        except RuntimeError as error:
            result.set_result(f"Rank 0 has stopped: {error}")

    threading.Thread(target=wait, daemon=True).start()
    return result.result()
