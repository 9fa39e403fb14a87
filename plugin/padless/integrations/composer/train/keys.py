"""The top-level keys of a training YAML, with Foundry's defaults."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from padless.config.keys import LARGEST_COUNT, Keys
from padless.config.values import YamlMapping, YamlValue
from padless.util.errors import PadlessError


class TrainerKeys(Keys):
    """These keys go to Composer's `Trainer` as they are."""

    max_duration: int | str
    seed: int = 17
    precision: Literal["fp32", "amp_fp16", "amp_bf16", "amp_fp8"] = "amp_bf16"
    dist_timeout: float = 600.0
    accumulate_train_batch_on_tokens: bool = True
    train_subset_num_batches: int = -1
    spin_dataloaders: bool = True
    eval_interval: int | str = 1
    eval_subset_num_batches: int = -1
    progress_bar: bool = False
    log_to_console: bool = True
    console_log_interval: int | str = "1ba"
    python_log_level: str = "debug"
    save_folder: str | None = None
    save_filename: str = "ep{epoch}-ba{batch}-rank{rank}.pt"
    save_interval: int | str = "1000ba"
    save_overwrite: bool = False
    save_weights_only: bool = False
    save_num_checkpoints_to_keep: int = -1
    save_ignore_keys: list[str] | None = None
    load_path: str | None = None
    load_weights_only: bool = False
    load_strict_model_weights: bool = True
    load_ignore_keys: list[str] | None = None
    autoresume: bool = False
    compile_config: YamlMapping | None = None


class RunKeys(TrainerKeys):
    """These are all the top-level keys that `padless train` takes."""

    model: YamlMapping
    tokenizer: YamlMapping
    optimizer: YamlMapping
    scheduler: YamlMapping
    train_loader: YamlMapping
    global_train_batch_size: int = Field(ge=1, le=LARGEST_COUNT)
    device_train_microbatch_size: int | float | Literal["auto"] = "auto"
    device_eval_batch_size: int | None = Field(None, ge=1, le=LARGEST_COUNT)
    max_seq_len: int | None = None
    eval_loader: YamlMapping | list[YamlMapping] | None = None
    eval_loaders: list[YamlMapping] | None = None
    eval_first: bool = False
    callbacks: dict[str, YamlMapping | None] = Field(default_factory=dict)
    algorithms: dict[str, YamlMapping | None] = Field(default_factory=dict)
    loggers: dict[str, YamlMapping | None] = Field(default_factory=dict)
    profiler: YamlMapping | None = None
    fsdp_config: YamlMapping | None = None
    run_name: str | None = Field(None, coerce_numbers_to_str=True)
    save_latest_filename: str | None = None
    only_hf_checkpoint: bool = False
    only_composer_checkpoint: bool = False
    log_config: bool = True
    metadata: YamlMapping = Field(default_factory=dict)
    flatten_metadata: bool = True
    max_split_size_mb: int | None = None
    expandable_segments: bool = True
    cuda_load_lazy: bool = False
    code_paths: list[str] | None = None
    variables: YamlMapping | None = None


_IN_CONTEXT = "Remove it, and score the saved folder with another tool, or use `padless_generation_eval`"
_DERIVED = "Remove it: it follows from `global_train_batch_size` and the number of ranks"
_WAYS_OUT = {
    **dict.fromkeys(("icl_tasks", "icl_tasks_str", "icl_subset_num_batches", "icl_seq_len"), _IN_CONTEXT),
    **dict.fromkeys(("eval_gauntlet", "eval_gauntlet_str"), _IN_CONTEXT),
    **dict.fromkeys(("device_train_batch_size", "device_train_grad_accum", "n_gpus"), _DERIVED),
    "tp_config": "Its strategies are for Foundry's MPT. Use `fsdp_config`",
}


def parse_run(config: Mapping[str, YamlValue]) -> RunKeys:
    """Check a YAML's top-level keys. One that needs Foundry is refused, with its remedy."""
    for key, way_out in _WAYS_OUT.items():
        if config.get(key) is not None:
            raise PadlessError(f"`{key}` needs LLM Foundry. {way_out}.")
    keys = RunKeys.parse({key: value for key, value in config.items() if key not in _WAYS_OUT}, "")
    for key in keys.tokenizer:
        if key not in ("name", "kwargs"):
            raise PadlessError(f"`tokenizer.{key}` is not a known key. Put it under `tokenizer.kwargs`.")
    if keys.eval_loader and keys.eval_loaders:
        raise PadlessError("Give `eval_loader` or `eval_loaders`, not both.")
    if keys.only_hf_checkpoint and "hf_checkpointer" not in keys.callbacks:
        raise PadlessError("`only_hf_checkpoint` needs the callback `hf_checkpointer`.")
    return keys
