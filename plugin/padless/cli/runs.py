"""Opening a loader of a training YAML for the reports, with the batch size and the length that the run gives it."""

import contextlib

from padless.batching.opening import open_schedule
from padless.batching.ranks import count_data_ranks
from padless.cli.run_config import key_of, loaders_of, parse, run_keys
from padless.cli.training_yaml import TrainingYaml
from padless.config.keys import check_count
from padless.config.loader import LoaderConfig
from padless.config.times import parse_duration
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.downloads import reading_signed_copies
from padless.reports.run import Run
from padless.util.errors import PadlessError


def loader_config(yaml: TrainingYaml, role: str) -> LoaderConfig:
    """Return a loader's keys, with what it must know of the run."""
    return parse({**run_keys(yaml, role), **loaders_of(yaml)[role]}, key_of(role), yaml.host)


def open_run(yaml: TrainingYaml, role: str, world_size: int, *, may_download: bool = False) -> Run:
    """Open a loader as a new run on so many ranks would. `may_download` allows a pass over remote streams."""
    with reading_signed_copies() if yaml.saved_order else contextlib.nullcontext():
        return _open_run(yaml, role, world_size, may_download=may_download)


def _open_run(yaml: TrainingYaml, role: str, world_size: int, *, may_download: bool) -> Run:
    config = loader_config(yaml, role)
    replication = config.dataset.replication
    if world_size == 1:
        world_size = replication  # The fewest that the loader can run on.
    data_ranks = count_data_ranks(world_size, replication)
    microbatch_size = yaml.get("device_train_microbatch_size")
    if not isinstance(microbatch_size, int):
        microbatch_size = None
    if role != "train":
        rank_batch_size = yaml.get("device_eval_batch_size")
        if not rank_batch_size:
            rank_batch_size = min(microbatch_size or 1, _train_batch_size(yaml, world_size) // world_size)
        rank_batch_size = check_count("`device_eval_batch_size`", int(rank_batch_size))
        schedule = open_schedule(config, yaml.tokenizer, rank_batch_size * data_ranks, may_download=may_download)
        schedule.set_length(None, _subset(yaml, "eval_subset_num_batches"))
        return Run(config, Tokenizer(yaml.tokenizer), schedule, "1ep", data_ranks)
    batch_size, duration = _train_batch_size(yaml, world_size) // replication, yaml.get("max_duration") or "1ep"
    schedule = open_schedule(config, yaml.tokenizer, batch_size, may_download=may_download)
    schedule.set_length(parse_duration(duration), _subset(yaml, "train_subset_num_batches"))
    schedule.require_duration()
    return Run(config, Tokenizer(yaml.tokenizer), schedule, duration, data_ranks, microbatch_size)


def _subset(yaml: TrainingYaml, key: str) -> int:
    steps = yaml.get(key)
    return steps if isinstance(steps, int) and steps > 0 else 0


def _train_batch_size(yaml: TrainingYaml, world_size: int) -> int:
    size = check_count(f"In {yaml.path}, `global_train_batch_size`", yaml.get("global_train_batch_size"))
    if size % world_size:
        raise PadlessError(f"`global_train_batch_size: {size}` cannot be divided among {world_size} ranks.")
    return size
