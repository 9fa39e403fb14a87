"""The keys of `padless_generation_eval`."""

import re
from collections.abc import Mapping
from pathlib import Path

from pydantic import Field, field_validator

from padless.config.dataset import FinetuningConfig
from padless.config.keys import Keys, as_dict
from padless.config.stock import translate_stock_keys
from padless.config.values import YamlMapping, YamlValue
from padless.util.errors import PadlessError
from padless.util.templates import Template

CALLBACK_NAME = "padless_generation_eval"

# An evaluation set takes these keys from the training data, unless it has them itself.
_ALWAYS_INHERITED = (
    "max_seq_len",
    "chat_template",
    "chat_template_kwargs",
    "chat_date",
    "special_tokens",
    "decoder_only_format",
    "cache_dir",
    "ignore_fields",
    "weight_field",
)
# It takes these only if its rows have the same fields.
_ROW_SHAPE = ("prompt_template", "response_template", "truncate_field", "preprocessing_fn")


class ScoringKeys(Keys):
    """These keys say how predictions are scored. They may stand at the top or in one set."""

    answer_pattern: str | None = None
    group_by: str | None = None

    @field_validator("answer_pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"it is no regular expression: {error}") from None
        return pattern


class SetConfig(FinetuningConfig, ScoringKeys):
    """These are the keys of one evaluation set."""

    name: str = Field("eval", pattern=r"^\w[\w.-]*$")
    reference_field: str | None = None


class EvaluationKeys(ScoringKeys):
    """These are the callback's top-level keys. `parse_sets` checks `dataset` and `datasets`."""

    dataset: YamlValue = None
    datasets: YamlValue = None
    metrics: list[str] = Field(default_factory=lambda: ["token_f1", "exact_match"], min_length=1)
    max_new_tokens: int = Field(64, ge=1)
    batch_size: int = Field(8, ge=1)
    stop: list[str] = Field(default_factory=list)
    generation_kwargs: YamlMapping = Field(default_factory=dict)
    output_dir: str | Path = "predictions"
    interval: str | int = "1ep"
    eval_first: bool = False
    overwrite: bool | None = None

    @field_validator("metrics", "stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        if isinstance(value, str):
            return [value]
        if isinstance(value, list):
            return [text for text in value if text != ""]
        return value

    @property
    def generates(self) -> bool:
        """Say whether any metric needs a generated answer."""
        return set(self.metrics) != {"loss"}


def parse_sets(keys: EvaluationKeys, training: Mapping[str, YamlValue]) -> list[SetConfig]:
    """Check each evaluation set. It takes what shapes a prompt from `training`, the keys of the training data."""
    scoring = keys.model_dump(include=set(ScoringKeys.model_fields))
    configs = []
    for where, values in _sets_by_key(keys).items():
        given = translate_stock_keys(as_dict(values, where), where)
        config = SetConfig.parse({**_inherited(given, training), **scoring, **given}, where).for_evaluation()
        if config.given("sources", "streams"):
            raise PadlessError(f"`{where}` is one set. List several under `datasets`.")
        configs.append(config)
    names = {config.name for config in configs}
    if not configs or len(names) < len(configs):
        raise PadlessError(f"Give each of `{CALLBACK_NAME}.datasets` its own `name`.")
    return configs


def _sets_by_key(keys: EvaluationKeys) -> dict[str, object]:
    """Return what the user wrote for each set, under the key by which messages name it."""
    if (keys.dataset is None) == (keys.datasets is None):
        raise PadlessError(f"`{CALLBACK_NAME}` needs either `dataset`, or `datasets` with a name for each.")
    if keys.dataset is not None:
        return {f"{CALLBACK_NAME}.dataset": keys.dataset}
    where = f"{CALLBACK_NAME}.datasets"
    if isinstance(keys.datasets, list):
        return {f"{where}[{index}]": values for index, values in enumerate(keys.datasets)}
    return {
        f"{where}.{name}": {"name": name, **as_dict(values, f"{where}.{name}")}
        for name, values in as_dict(keys.datasets, where).items()
    }


def _inherited(given: Mapping[str, YamlValue], training: Mapping[str, YamlValue]) -> YamlMapping:
    """Return the keys that a set takes from the training data, which depend on those that it was `given`."""
    keys = list(_ALWAYS_INHERITED)
    if "prompt_template" not in given and "preprocessing_fn" not in given:
        keys += _ROW_SHAPE
    elif given.get("prompt_template") == training.get("prompt_template"):
        keys += ["response_template", "truncate_field"]
    elif given.get("reference_field"):
        template = Template(training.get("response_template") or "", "response_template")
        if len(template.fields) == 1:  # The reference can fill that field, whatever its name.
            keys.append("response_template")
    return {key: training[key] for key in keys if key in training}
