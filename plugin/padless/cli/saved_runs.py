"""Where a command learns a run's history: from the monitor's order file, or from a checkpoint."""

import contextlib
import dataclasses
import json
import os
import re
from pathlib import Path

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from padless.batching.earlier_rules import hashes_whole_rows
from padless.batching.fingerprint import BATCH_SIZE, WAY_OF_READING
from padless.batching.opening import open_schedule
from padless.batching.state import SavedRun
from padless.batching.timeline import Position
from padless.cli.checkpoints import loader_state_in
from padless.cli.run_config import ignores_data_state
from padless.cli.runs import loader_config
from padless.cli.training_yaml import TrainingYaml
from padless.config.keys import as_dict
from padless.config.values import YamlMapping
from padless.data.sources.downloads import local_copy, names_in
from padless.data.sources.versions import is_address
from padless.order.order import ORDER_VERSION
from padless.reports import loss_files
from padless.reports.run import Run
from padless.util.errors import PadlessError, warn_once
from padless.util.json_value import JsonValue


def with_history(run: Run, config: TrainingYaml, checkpoint: str | None, *, has_trained: bool = False) -> Run:
    """Resume the run from its history, where that is known. If it `has_trained`, a remote search is always worth it."""
    if run.config.keys.evaluation:
        return run
    if checkpoint or config.saved_order:
        state = loader_state_in(checkpoint, run.config.dataset.cache) if checkpoint else config.saved_order
        match: tuple[Run, SavedRun] | None = _named_run(
            run, checkpoint or config.path, state, may_change=bool(checkpoint)
        )
    else:
        match = _latest_run_in(run_folder(config), run, has_trained=has_trained)
    if match is None:
        return run
    run, saved = match
    saved.resume()
    run.schedule.reopen_past_sources()
    return dataclasses.replace(run, is_as_trained=True)


def check_resumes(run: Run, config: YamlMapping) -> None:
    """Refuse a run that cannot go on from the local checkpoint that `autoresume` or `load_path` would give it."""
    run_name = str(config.get("run_name") or os.environ.get("RUN_NAME") or "")

    def filled_in(path: str) -> str:
        return path.replace("{run_name}", run_name).replace("{rank}", "0")

    checkpoint = None
    if config.get("autoresume") and config.get("save_folder"):
        names = [config.get("save_latest_filename"), "latest-rank0.pt", "latest-sharded-rank0"]
        paths = [filled_in(f"{config['save_folder']}/{name}") for name in names if name]
        checkpoint = next(filter(os.path.exists, paths), None)
    load_path = filled_in(str(config.get("load_path") or ""))
    if not checkpoint and load_path and not is_address(load_path) and "{" not in load_path:
        if not os.path.exists(load_path):
            raise PadlessError(f"There is no checkpoint at {load_path}, which `load_path` names.")
        checkpoint = None if config.get("load_weights_only") else load_path
    if checkpoint and not ignores_data_state(config):
        _named_run(run, checkpoint, loader_state_in(checkpoint, run.config.dataset.cache), may_change=True)


def run_folder(config: TrainingYaml) -> str | None:
    """Return where the monitor saves, or None where the YAML does not say, as for a run that is named as it starts."""
    if order := config.saved_order:
        beside = Path(config.path).parent
        return str(beside) if (beside / loss_files.FOLDER).exists() else order.get("folder") or str(beside)
    with contextlib.suppress(PadlessError):  # A key that only training needs may be unset.
        callbacks = as_dict(config.get("callbacks") or {}, "callbacks")
        monitor = as_dict(callbacks.get("padless_monitor") or {}, "callbacks.padless_monitor")
        run_name = config.get("run_name") or os.environ.get("RUN_NAME") or "{run_name}"
        folder = str(monitor.get("save_folder") or config.get("save_folder") or "")
        folder = folder.replace("{rank}", "0").replace("{run_name}", str(run_name))
        if folder and "{run_name}" not in folder:
            return folder
    return None


def has_holdout_of_whole_rows(config: TrainingYaml, checkpoint: str) -> bool:
    """Tell whether a checkpoint's run set rows aside by all their fields, though the YAML does not say so."""
    with contextlib.suppress(PadlessError):  # An exported model holds no state, and the YAML need not have a loader.
        loader = loader_config(config, config.roles("train")[0])
        if loader != loader.with_holdout_by_all_fields():
            return hashes_whole_rows(json.loads(loader_state_in(checkpoint, loader.dataset.cache)["fingerprint"]))
    return False


def _named_run(run: Run, name: str, state: JsonValue, *, may_change: bool) -> tuple[Run, SavedRun]:
    """An order file answers for its run or not at all. From a checkpoint, it `may_change` as at a resume."""
    run, saved = _saved_run(name, state, run)
    refused, continuable = saved.changes()
    if not (may_change and run.config.dataset.on_change == "continue"):
        refused += continuable
    if refused:
        listed = "".join(f"\n  {change}" for change in refused)
        raise PadlessError(f"This is no longer the order that {name} describes:{listed}\nRestore these.")
    return run, saved


def _latest_run_in(folder: str | None, run: Run, *, has_trained: bool) -> tuple[Run, SavedRun] | None:
    """Return the run of the latest order file that has the present settings."""
    keys = run.config.dataset
    may_change = keys.on_change == "continue"
    is_worth_a_request = has_trained or may_change or keys.stages or keys.skip_steps
    order_files = (
        _order_files_in(folder, keys.cache) if folder and (is_worth_a_request or not is_address(folder)) else []
    )
    mismatches = []
    for name, content in order_files:
        as_saved, saved = _saved_run(name, content, run)
        refused, continuable = saved.changes()
        if not (refused or continuable):
            if saved.history.stages[1:] or saved.history.skipped_steps:
                warn_once(f"This follows the history in {name}.")
            return as_saved, saved
        mismatches.append(f"and not that of {name}. Since then, {(refused + continuable)[0]}")
    fresh = "This is the order of a fresh start"
    if mismatches:
        warn_once(f"{fresh}, {mismatches[0]}.")
    elif may_change or any(stage.time.unit == "dur" for stage in run.config.stages):
        warn_once(f"{fresh}. For a run that was resumed with other settings, name its --checkpoint.")
    return None


def _saved_run(name: str, content: JsonValue, run: Run) -> tuple[Run, SavedRun]:
    """Read a loader's state, or what an order file has under `variables.padless`. The run takes its holdout."""
    try:
        fingerprint, is_known = content["fingerprint"], content.get("order_version", 1) <= ORDER_VERSION
        if is_known:
            fingerprint = json.loads(fingerprint) if isinstance(fingerprint, str) else fingerprint
            _ = fingerprint[BATCH_SIZE], fingerprint[WAY_OF_READING]  # Every version has these.
            position = Position(content.get("epoch", 0), content.get("step", 0))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise PadlessError(f"{name} is damaged: {error!r}.") from None
    if not is_known:
        raise PadlessError(f"{name} was written by a later padless. Upgrade to read it.")
    config = run.config.with_holdout_by_all_fields() if hashes_whole_rows(fingerprint) else run.config
    if config != run.config:
        schedule = open_schedule(config, run.tokenizer.original, run.schedule.batch_size, reopened=run.schedule)
        schedule.set_length(run.schedule.duration, run.schedule.subset)
        run = dataclasses.replace(run, config=config, schedule=schedule)
    return run, SavedRun(fingerprint, position, run.schedule, run.config.dataset)


def _order_files_in(folder: str, cache: Path) -> list[tuple[str, JsonValue]]:
    """Return the address of each order file with what it has under `variables.padless`, the last started first."""
    files: list[tuple[str, JsonValue]] = []
    for name in names_in(folder):
        if not re.fullmatch(r"padless-order-\w+\.yaml", name):
            continue
        address = f"{folder.rstrip('/')}/{name}"
        path = local_copy(address, cache)
        try:
            files.append((address, OmegaConf.to_container(OmegaConf.load(path).variables.padless, resolve=True)))
        except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
            raise PadlessError(f"Cannot read {address}: {str(error).splitlines()[0]}. Restore or remove it.") from None
    return sorted(files, key=lambda file: -file[1].get("started", 0) if isinstance(file[1], dict) else 0)
