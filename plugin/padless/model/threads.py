"""Keeping other threads away from a model while a flat pass has patched it."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from padless.util.errors import PadlessError


class Claim(NamedTuple):
    """One thread's use of a model."""

    config_id: int  # The config stands for the model, since it is patched too and two models may have the same one.
    thread: int
    is_exclusive: bool
    is_flat: bool  # Whether it is for a flat pass or its check, whose calls `padless.patch` must leave alone.


current_claim: ContextVar[Claim | None] = ContextVar("claim", default=None)
_claims: list[Claim] = []
_claims_lock = threading.Lock()


def second_thread_error() -> PadlessError:
    """Return the error for a thread that runs a model while another thread does."""
    return PadlessError(
        "Another thread is running this model, which is patched for the length of a flat pass. Call it from one "
        "thread at a time, or give each thread its own `copy.deepcopy` of it."
    )


@contextlib.contextmanager
def holding(claim: Claim) -> Iterator[None]:
    """Hold a claim for a `with` block, or refuse. Autograd's threads hold that of the thread whose layer they rerun."""
    with _claims_lock:
        for other in _claims:
            is_rival = other.config_id == claim.config_id and other.thread != claim.thread
            if is_rival and (other.is_exclusive or claim.is_exclusive):
                raise second_thread_error()
        _claims.append(claim)
    token = current_claim.set(claim)
    try:
        yield
    finally:
        current_claim.reset(token)
        with _claims_lock:
            _claims.remove(claim)


def is_in_flat_pass(config: object) -> bool:
    """Tell whether this thread is running a flat pass, or the start-up check, on the model that has this config."""
    claim = current_claim.get()
    return claim is not None and claim.is_flat and claim.config_id == id(config)


@torch.compiler.disable
def claim_model(config: object, *, is_exclusive: bool, is_flat: bool = True) -> contextlib.ExitStack:
    """Claim the model that has this config until `release_model`. Only calls that patch nothing may overlap."""
    held = contextlib.ExitStack()
    held.enter_context(holding(Claim(id(config), threading.get_ident(), is_exclusive, is_exclusive and is_flat)))
    return held


@torch.compiler.disable
def release_model(held: contextlib.ExitStack) -> None:
    """End a claim. This is a function, and no `with` block, so that torch.compile leaves it out."""
    held.close()
