"""`padless plan`: check all that a run checks before its first step, and then count what it would be fed."""

import copy
import dataclasses
import os
from collections.abc import Iterator

from padless.batching.collators import collator_factory
from padless.batching.cost import cost_of_model
from padless.batching.counters import token_counter
from padless.batching.data_check import check_data
from padless.batching.rank_batches import make_batch
from padless.cli.architecture import read_model_config
from padless.cli.preflight import check_and_complete_loaders
from padless.cli.run_config import LOADERS, evaluation_keys, loaders_of, training_keys
from padless.cli.runs import loader_config, open_run
from padless.cli.saved_runs import check_resumes, with_history
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import CALLBACK_NAME, EvaluationKeys
from padless.config.keys import as_dict
from padless.config.model import DPOKeys
from padless.config.times import parse_duration, parse_time
from padless.config.values import YamlMapping
from padless.data.leaks import check_holdout, files_of
from padless.data.streamed import Streams
from padless.reports.dry_run import dry_run
from padless.reports.overlap import overlap_warnings
from padless.reports.printing import Report
from padless.reports.run import Run
from padless.reports.samples import ROWS_SAMPLED, Sample
from padless.util.errors import PadlessError
from padless.util.extensions import choose

_MOST_ROWS_COMPARED_UNASKED = 1_000_000
_NEEDED_TO_TRAIN = ("model", "optimizer", "scheduler", "max_duration")
_MAPPINGS = ("model", "optimizer", "scheduler", "algorithms", "callbacks", "loggers", "fsdp_config", "tp_config")
_WARMUP_SCHEDULERS = ("constant_with_warmup", "cosine_with_warmup", "linear_decay_with_warmup", "inv_sqrt_with_warmup")


def plan(
    yaml: TrainingYaml, loader: str | None, world_size: int, checkpoint: str | None, most_listed: int, *, is_exact: bool
) -> Report:
    """Return the report on one loader. By default it is the training one, and all others are checked too."""
    config, warnings = _resolved(yaml)
    role = yaml.roles(loader or "train")[0]
    run = open_run(yaml, role, world_size, may_download=is_exact)
    model = config.get("model") or {}
    model_config = read_model_config(model, is_flat=not run.config.is_padded)
    if model_config is None:
        name = model["pretrained_model_name_or_path"]
        warnings.append(f"The config of {name} cannot be read here, so its architecture is not checked.")
    if not yaml.saved_order:  # That is of a run that has begun, and has only some of its keys.
        _check_keys(yaml, config, world_size)
    if role == "train" and not checkpoint:
        check_resumes(run, config)
    run = _measured(with_history(run, yaml, checkpoint), is_exact=is_exact)
    run = dataclasses.replace(run, cost=cost_of_model(model_config or {}, run.config.dataset.max_seq_len))
    _check_first_batch(run)
    others = {} if loader else _checked_evaluations(yaml, run)
    report = dry_run(run, most_listed)
    if others and not (run.is_remote or run.samples) and report["rows"] <= _MOST_ROWS_COMPARED_UNASKED:
        warnings += overlap_warnings(run, {name: other for name, other in others.items() if not other.is_remote})
    report["warnings"] += warnings
    return report


def _resolved(yaml: TrainingYaml) -> tuple[YamlMapping, list[str]]:
    """Return the keys that can be read here, and warnings of what is missing. A job may set those as it starts."""
    config, warnings = {}, []
    for key in yaml:
        try:
            config[key] = yaml[key]
        except PadlessError as error:
            warnings.append(f"`{key}` is not checked. {error}")
    for key in _MAPPINGS:
        as_dict(config.get(key) or {}, key)
    has_run_name = config.get("run_name") or {"RUN_NAME", "COMPOSER_RUN_NAME"} & os.environ.keys()
    if config.get("autoresume") and not has_run_name:
        warnings.append("`autoresume` needs a `run_name`, or RUN_NAME in the job's environment.")
    missing = [f"`{key}`" for key in _NEEDED_TO_TRAIN if key not in list(yaml)]
    if missing and not yaml.saved_order:
        warnings.append(f"To train, the YAML also needs {', '.join(missing)}.")
    return config, warnings


def _check_keys(yaml: TrainingYaml, config: YamlMapping, world_size: int) -> None:
    check_and_complete_loaders(copy.deepcopy(config), yaml.host, world_size)
    model = config.get("model") or {}
    if model.get("objective"):
        choose("objective", model["objective"], {})
    if model.get("name") == "padless_dpo":
        from padless.objectives.losses import choose_loss

        choose_loss(DPOKeys.take_from(dict(model), "model").loss_type)
    if config.get("autoresume") and "save_folder" not in list(yaml):
        raise PadlessError("`autoresume` needs a `save_folder`.")
    _check_warmup(config)
    yaml.host.check(config)


def _check_warmup(config: YamlMapping) -> None:
    """Composer's schedulers cannot compare times in different units, but for epochs and batches."""
    scheduler, duration = config.get("scheduler") or {}, parse_duration(config.get("max_duration"))
    if scheduler.get("name") not in _WARMUP_SCHEDULERS or duration is None:
        return

    def units() -> Iterator[str]:
        for time in map(parse_time, (scheduler.get("t_warmup"), scheduler.get("t_max", "1dur"))):
            unit = duration.unit if time is None or time.unit == "dur" else time.unit
            yield "ba" if unit == "ep" else unit

    if len(set(units())) > 1:
        raise PadlessError(
            f"`scheduler.t_warmup: {scheduler.get('t_warmup')}` must be in the unit of `t_max`, which by default is "
            f"that of `max_duration: {config['max_duration']}`. A time in `dur` has that unit too."
        )


def _measured(run: Run, *, is_exact: bool) -> Run:
    """Learn the lengths of local data: all where it is small, and else those of a sample."""
    dataset = run.dataset
    if dataset.known_stores() is not None or (run.is_remote and not is_exact):
        return run
    if is_exact or all(len(source) <= ROWS_SAMPLED for source in dataset.sources):
        dataset.stores()
        return run
    is_streamed = run.config.dataset.is_streamed
    return dataclasses.replace(run, samples=[Sample(source, is_streamed=is_streamed) for source in dataset.sources])


def _check_first_batch(run: Run) -> None:
    """Check the data as a loader does, and collate and count a batch with the parts that the YAML names."""
    config = run.config
    check_data(run.schedule, config)
    collator = collator_factory(config.keys.collator)(config.collator, run.tokenizer.original)
    count_tokens = token_counter(config.keys.token_counter)
    if isinstance(run.schedule.present_dataset, Streams):
        run.schedule.present_dataset.rows.check_cache_keys(config.dataset.cache_limit)
    position = run.timeline.normalised(run.schedule.resumed_at)
    if run.schedule.is_left_out(position):
        return
    places = run.timeline.places(position)[: 1 if run.is_remote else None]  # Each may need a download.
    sources, reading = run.dataset.read(run.schedule.order.at(position.epoch, places).indices)
    try:
        count_tokens(make_batch(reading.examples, sources, collator))
    except PadlessError:
        raise
    except Exception as error:  # These parts may be the user's own code.
        parts = f"`collator: {config.keys.collator}` or `token_counter: {config.keys.token_counter}`"
        raise PadlessError(f"{parts} fails on the first batch: {error!r}. Correct it.") from error


def _checked_evaluations(yaml: TrainingYaml, training: Run) -> dict[str, Run]:
    """Open the eval loaders and read the sets for generation, as the run does before its first step."""
    trained, runs = files_of(training.config, training.schedule.present_dataset), {}
    # An earlier run's history may have changed how training hashes, and its eval loaders would then follow.
    as_in_yaml = files_of(loader_config(yaml, "train"), training.schedule.present_dataset)
    for role, loader in loaders_of(yaml).items():
        if role != "train" and loader.get("name") in LOADERS:
            runs[role] = run = open_run(yaml, role, 1)
            _check_first_batch(run)
            check_holdout(as_in_yaml, files_of(run.config, run.dataset), f"The loader `{role}`")
    if CALLBACK_NAME in (yaml.get("callbacks") or {}):
        from padless.evaluation.sets import Evaluation  # It imports the model's code, which no report needs.

        keys = EvaluationKeys.parse(evaluation_keys(yaml["callbacks"][CALLBACK_NAME] or {}, yaml.host), CALLBACK_NAME)
        Evaluation(keys, training_keys(yaml, yaml.host), yaml.tokenizer, trained)
    return runs
