"""What a model was allowed as it was loaded, and the error for one that needs more."""

import contextlib
from collections.abc import Iterator
from typing import TypedDict

from torch import nn

from padless.util.errors import PadlessError

_ATTRIBUTE = "_padless_hub_options"


class HubOptions(TypedDict):
    """These go to `from_pretrained`, which would ask at the terminal if it had no `trust_remote_code`."""

    trust_remote_code: bool
    token: bool | str | None


def keep_hub_options(model: nn.Module, options: HubOptions) -> None:
    """Note how a model was loaded, so that its reference is loaded in the same way."""
    for module in model.modules():
        if hasattr(module, "name_or_path"):  # An adapter's wrapper, and the model within it.
            setattr(module, _ATTRIBUTE, options)


def hub_options_for(name: str, policy: nn.Module) -> HubOptions:
    """Return the options with which to load the model `name` as the reference of `policy`."""
    # Where users load the policy themselves, they have trusted only the code that it already runs.
    runs_its_code = any(type(module).__module__.startswith("transformers_modules.") for module in policy.modules())
    default = HubOptions(trust_remote_code=runs_its_code and name == policy.name_or_path, token=None)
    return getattr(policy, _ATTRIBUTE, default)


@contextlib.contextmanager
def explain_remote_code(name: str, key: str) -> Iterator[None]:
    """Turn transformers' refusal to run the code of `name` into an error that names the YAML's key."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, PadlessError) or "trust_remote_code" not in str(error):
            raise
        raise PadlessError(
            f"{name} needs Python code of its own to load. If you have read it and trust it, set `{key}: true`."
        ) from None
