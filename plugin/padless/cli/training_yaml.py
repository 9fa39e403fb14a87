"""A training YAML, read as Foundry reads it but without Foundry."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from padless.cli.registry import HostRegistry
from padless.cli.run_config import LOADERS, key_of, loaders_of
from padless.config.values import YamlMapping, YamlValue
from padless.util.errors import PadlessError, suggest
from padless.util.extensions import make_importable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LIST_INDEX = re.compile(r"\.\d+(\.|$)|\[\d+\]")  # As in `sources.0.weight` or `sources[0].weight`.


def _load(path: str, overrides: Sequence[str]) -> DictConfig:
    for override in overrides:
        if "=" not in override:
            raise PadlessError(f"`{override}` is no override. Write it as key=value.")
    try:
        config = OmegaConf.load(path)
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise PadlessError(f"Cannot read {path}: {error}") from None
    if not isinstance(config, DictConfig):
        raise PadlessError(f"{path} must hold a mapping of keys to values.")
    for override in overrides:
        try:
            config = _with_override(config, override)
        except (TypeError, ValueError, LookupError, yaml.YAMLError, OmegaConfBaseException) as error:
            raise PadlessError(f"Cannot apply `{override}`: {str(error).splitlines()[0]}") from None
    return config


def _with_override(config: DictConfig, override: str) -> DictConfig:
    """Foundry merges, which cannot reach into a list. An update can, but would not follow an interpolation."""
    key, _, _ = override.partition("=")
    if _LIST_INDEX.search(key):
        config.merge_with_dotlist([override])
        return config
    return cast(DictConfig, OmegaConf.merge(config, OmegaConf.from_cli([override])))


def _run_code(path: str, host: HostRegistry) -> None:
    try:
        host.run_code(path)
    except Exception as error:  # It is the user's own code.
        if isinstance(error, ModuleNotFoundError) and error.name == "llmfoundry":
            raise PadlessError(
                f"{path}, of `code_paths`, needs LLM Foundry. Without it, name a part as `module:Class`."
            ) from None
        raise PadlessError(f"Cannot run {path}, of `code_paths`: {error.__cause__ or error}") from None


class TrainingYaml(Mapping[str, YamlValue]):
    """This maps a YAML's top-level keys to their values, after `key=value` overrides. Making one runs `code_paths`.

    A key is resolved when it is read, so one that only training needs may be unset.
    """

    def __init__(self, path: str, overrides: Sequence[str], host: HostRegistry) -> None:
        self.path = path
        self.host = host
        self._config = _load(path, overrides)
        sys.path.append(os.getcwd())  # As under `composer -m`, for `preprocessing_fn`.
        make_importable(self.get("code_paths") or ())
        for code_path in self.get("code_paths") or ():
            _run_code(code_path, host)

    def __getitem__(self, key: str) -> YamlValue:
        if key not in list(self):
            raise KeyError(key)
        try:
            value = self._config[key]
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            raise PadlessError(f"In {self.path}, `{error.full_key}`: {str(error).splitlines()[0]}") from None

    def __iter__(self) -> Iterator[str]:
        return map(str, self._config)

    def __len__(self) -> int:
        return len(self._config)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """This is the tokenizer that the YAML names, loaded on first use."""
        keys = self.get("tokenizer")
        if not isinstance(keys, dict) or not keys.get("name"):
            raise PadlessError(f"{self.path} needs `tokenizer.name`.")
        name, arguments = keys["name"], keys.get("kwargs") or {}
        try:
            return self.host.tokenizer(name, arguments, has_run_code=bool(self.get("code_paths")))
        except PadlessError:
            raise
        except (OSError, ValueError) as error:
            raise PadlessError(f"Cannot load the tokenizer {name}: {str(error).splitlines()[0]}") from None

    def callback_keys(self, name: str) -> YamlMapping:
        """Return the keys of a callback that the YAML must have."""
        keys = (self.get("callbacks") or {}).get(name)
        if keys is None:
            raise PadlessError(f"The YAML has no `callbacks.{name}`, which this command reads.")
        return keys

    def roles(self, wanted: str | None) -> list[str]:
        """Return the roles of the padless loaders that `--loader` names, or of all without it."""
        loaders = loaders_of(self)
        roles = [role for role in loaders if wanted in (None, role, key_of(role), role.removeprefix("eval/"))]
        eval_roles = [role for role in loaders if role != "train"]
        if not roles and wanted in ("eval", "eval_loader") and len(eval_roles) == 1:
            roles = eval_roles  # The only eval loader needs no label.
        if not roles:
            names = [role.removeprefix("eval/") for role in loaders]
            advice = suggest(wanted, names) if names else ""
            raise PadlessError(f"{self.path} has no loader `{wanted or 'train'}`. {advice}")
        padless_roles = [role for role in roles if loaders[role].get("name") in LOADERS]
        if not padless_roles:
            name = loaders[roles[0]].get("name")
            raise PadlessError(f"`{key_of(roles[0])}.name` is `{name}`. Set it to {' or '.join(LOADERS)}.")
        return padless_roles

    @property
    def saved_order(self) -> YamlMapping | None:
        """This is what the monitor has added to an order file. Any other YAML has None."""
        is_order_file = OmegaConf.select(self._config, "variables.padless.fingerprint")
        return self["variables"]["padless"] if is_order_file else None
