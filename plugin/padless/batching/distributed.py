"""The little that ranks need to tell each other."""

import contextlib
import datetime
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
import torch
from torch import distributed

from padless.util.errors import PadlessError, log

T = TypeVar("T")
_FOR_EVER = datetime.timedelta(days=20)  # Near the most that the store's clock takes.
_TIME_TO_BE_HEARD = datetime.timedelta(seconds=20)
_meeting_numbers = itertools.count()


def rank_and_world_size() -> tuple[int, int]:
    """Return those of torch's default process group, or 0 and 1 if there is none."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def has_peers() -> bool:
    """Tell whether other processes take part in the run. Ranks that are simulated in one process do not count."""
    return rank_and_world_size()[1] > 1


def gather_integers(values: list[int]) -> np.ndarray:
    """Return every rank's values, in a row for each rank. All ranks call this together."""
    if not has_peers():
        return np.array([values])
    rank, world_size = rank_and_world_size()
    table = torch.zeros((world_size, len(values)), dtype=torch.int64, device="cpu")
    table[rank] = torch.tensor(values, device="cpu")
    if "cpu:" not in distributed.get_backend_config():
        table = table.to(torch.accelerator.current_accelerator())
    distributed.all_reduce(table)
    return table.cpu().numpy()


def gather_objects(value: T) -> list[T]:
    """Return every rank's value, in the order of the ranks. All ranks call this together."""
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
    meeting = f"padless/{next(_meeting_numbers)}"
    arrived, failure, heard = f"{meeting}/arrived", f"{meeting}/failure", f"{meeting}/heard"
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


def _wait_for(store: "distributed.Store", key: str) -> str:
    """Wait for a key in a thread, since signals such as Ctrl-C do not interrupt the store's own wait."""
    result: Future[str] = Future()

    def wait() -> None:
        try:
            store.wait([key], _FOR_EVER)
            result.set_result(store.get(key).decode())
        except RuntimeError as error:
            result.set_result(f"Rank 0 has stopped: {error}")

    threading.Thread(target=wait, daemon=True).start()
    return result.result()
