"""The few settings that each stage needs, taken from the keys."""

from dataclasses import dataclass, field
from pathlib import Path

from padless.config.values import YamlMapping


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """These options say how the bytes of a file become rows."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    text_field: str = "text"
    is_one_document: bool = False  # Plain text otherwise has a document on each line.
    skips_bad_rows: bool = False
    known_columns: tuple[str, ...] = ()  # A line that names these is a table's header.
    may_read_any_column: bool = False  # As a `preprocessing_fn` may.


@dataclass(frozen=True, kw_only=True)
class Location:
    """A location says where files or a data set of the hub are, and how to read them."""

    cache: Path
    path: str | Path | list[str | Path] | None = None
    rows: object = field(default=None, repr=False)
    hf_name: str | None = None
    hf_kwargs: YamlMapping = field(default_factory=dict)
    safe_load: bool = False
    split: str | None = None
    avoids_train_split: bool = False  # As an evaluation does that has neither `split` nor `holdout`.
    format: str | None = None
    dtype: str | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)


@dataclass(frozen=True, kw_only=True)
class CollatorOptions:
    """These options name a collator, and say what kind of model it makes batches for."""

    name: str
    is_encoder_decoder: bool = False
    mlm_probability: float | None = None
    seed: int = 0

    @property
    def is_causal(self) -> bool:
        return not (self.is_encoder_decoder or self.mlm_probability)
