"""What each command does. Each returns its result, and the same as lines of text."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from padless.cli.host import Host
from padless.cli.saved_runs import run_folder, with_history
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import ScoringKeys
from padless.data.examples.encoded import TOKEN_ENTRIES
from padless.evaluation.predictions import score_file
from padless.feeds.feed import Feed
from padless.reports import plots, printing, provenance
from padless.reports.architecture import architecture_warnings
from padless.reports.dry_run import dry_run
from padless.reports.loss_files import read_losses
from padless.reports.losses import loss_lines, survey, with_text
from padless.reports.overlap import find_overlap, overlap_lines, overlap_warnings
from padless.reports.run import Run
from padless.reports.stages import stage_report
from padless.util.errors import PadlessError, counted

Outcome = tuple[Any, Iterable[str]]

_MOST_ROWS_COMPARED_UNASKED = 1_000_000


def _run(options: Namespace, host: Host) -> Run:
    return _run_of(TrainingYaml(options.config, options.overrides, host), options)


def _run_of(config: TrainingYaml, options: Namespace) -> Run:
    run = config.open(config.roles(options.loader or "train")[0], options.world_size)
    return with_history(run, config, options.checkpoint)


def train(options: Namespace, host: Host) -> Outcome:
    host.train(TrainingYaml(options.config, options.overrides, host))
    return None, ()


def prepare(options: Namespace, host: Host) -> Outcome:
    config = TrainingYaml(options.config, options.overrides, host)
    stores: list[dict[str, Any]] = []
    for role in config.roles(options.loader):
        feed = config.open(role, options.world_size, may_download=True).feed
        for source, store in zip(feed.source_names, feed.prepare(), strict=True):
            counts = {"examples": store.counts["examples"], "tokens": {key: store.counts[key] for key in TOKEN_ENTRIES}}
            stores.append({"loader": role, "source": source, "store": str(store.folder), **counts})
    line = "{loader}, {source}: {0}, {tokens[read]:,} tokens read, in {store}"
    return {"stores": stores}, (line.format(counted(each["examples"], "example"), **each) for each in stores)


def plan(options: Namespace, host: Host) -> Outcome:
    config = TrainingYaml(options.config, options.overrides, host)
    run = _run_of(config, options)
    if not _is_remote(run.feed):
        run.feed.prepare()
    report = dry_run(run, options.rows or (10_000 if options.json else 10))
    report["warnings"] += architecture_warnings(config.get("model") or {}, is_flat=not run.feed.config.is_padded)
    if not (options.loader or _is_remote(run.feed)) and report["rows"] <= _MOST_ROWS_COMPARED_UNASKED:
        try:
            local = {role: feed for role, feed in _eval_feeds(config).items() if not _is_remote(feed)}
            report["warnings"] += overlap_warnings(run.feed, local)
        except PadlessError as error:
            report["warnings"].append(f"An eval loader cannot be read: {error}")
    if options.plot:
        plots.plot_plan(report, options.plot)
    return report, printing.plan_lines(report)


def _is_remote(feed: Feed) -> bool:
    dataset = feed.config.dataset
    return dataset.is_streamed and any(stream.remote for stream in dataset.stream_keys().values())


def _eval_feeds(config: TrainingYaml, *, may_download: bool = False) -> dict[str, Feed]:
    roles = (role for role in config.roles(None) if role != "train")
    return {role: config.open(role, 1, may_download=may_download).feed for role in roles}


def overlap(options: Namespace, host: Host) -> Outcome:
    config = TrainingYaml(options.config, options.overrides, host)
    training = config.open(config.roles("train")[0], 1, may_download=True).feed
    found = find_overlap(
        training, _eval_feeds(config, may_download=True), options.rows or (10_000 if options.json else 20)
    )
    return found, overlap_lines(found)


def show(options: Namespace, host: Host) -> Outcome:
    entries = provenance.show(_run(options, host), options.step)
    return entries, printing.show_lines(entries)


def find(options: Namespace, host: Host) -> Outcome:
    if options.row is not None:
        entries = provenance.find_row(_run(options, host), options.file, options.row)
    elif options.text is not None:
        entries = provenance.find_text(_run(options, host), options.text, options.file)
    else:
        entries = provenance.find_document(_run(options, host), options.document)
    return entries, printing.find_lines(entries)


def losses(options: Namespace, host: Host) -> Outcome:
    config = TrainingYaml(options.config, options.overrides, host)
    if not (folder := run_folder(config)):
        raise PadlessError(
            f"{options.config} does not say where the run saves. Add save_folder=FOLDER or run_name=NAME."
        )
    run = with_history(config.open(config.roles("train")[0], 1), config, options.checkpoint, has_trained=True)
    tables = read_losses(folder, run.feed.config.dataset.cache, options.steps)
    most_listed = options.rows or (1000 if options.json else 10)
    found = survey(tables, options.source, most_listed, has_pairs=run.feed.config.dataset.keeps_groups_whole)
    if options.plot:
        last = max(int(each[:, 0].max(initial=1)) for each in found.by_source.values())
        plots.plot_losses(found.by_source, stage_report(run, last), options.plot)
    entries = with_text(run, found.highest)
    return entries, loss_lines(entries)


def score(options: Namespace, host: Host) -> Outcome:
    keys = ScoringKeys.parse({"answer_pattern": options.answer_pattern, "group_by": options.group_by}, "score")
    scores = score_file(options.predictions, options.metrics, keys)
    return scores, printing.score_lines(scores)


def evaluate(options: Namespace, host: Host) -> Outcome:
    config = TrainingYaml(options.config, options.overrides, host)
    results = host.evaluate(config, options.checkpoint)
    return results, printing.score_lines(results)
