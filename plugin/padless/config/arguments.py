"""The keyword arguments of the public calls, as a type checker sees them.

Each class mirrors a pydantic model, which holds the defaults and checks the values at run time. A call takes them as
`**keys: Unpack[LoaderArguments]`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, TypedDict

from padless.config.values import YamlValue

# The keys under `dataset`, which docs/keys.md lists. They depend on the kind of data, and are checked at run time.
DatasetKeys: TypeAlias = Mapping[str, YamlValue]


class LoaderArguments(TypedDict, total=False):
    """A loader takes these keys beside `dataset`. They mirror `LoaderKeys`."""

    collator: str
    token_counter: str
    drop_last: bool
    num_workers: int
    pin_memory: bool
    prefetch_factor: int
    persistent_workers: bool
    timeout: float
    label: str | None
    seed: int
    evaluation: bool
    share_prefixes: bool | Literal["always"]


class DPOArguments(TypedDict, total=False):
    """A preference loss takes these keys. They mirror `DPOKeys`."""

    loss_type: str
    beta: float
    label_smoothing: float
    sft_alpha: float
    simpo_gamma: float
    reference_model_name_or_path: str | None


class GenerationEvalArguments(TypedDict, total=False):
    """`GenerationEval` takes these keys. They mirror `EvaluationKeys`."""

    dataset: DatasetKeys
    datasets: Mapping[str, DatasetKeys] | Sequence[DatasetKeys]
    metrics: str | Sequence[str]
    answer_pattern: str | None
    group_by: str | None
    max_new_tokens: int
    batch_size: int
    stop: str | Sequence[str]
    generation_kwargs: Mapping[str, object]
    output_dir: str | Path
    interval: str | int
    eval_first: bool
    overwrite: bool | None
