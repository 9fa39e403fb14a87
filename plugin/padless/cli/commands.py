"""What each command does. Each returns its result, and the same as lines of text."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from padless.cli.host import Host
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import ScoringKeys
from padless.evaluation.predictions import score_file
from padless.examples.encoded import TOKEN_ENTRIES
from padless.reports import printing, provenance
from padless.reports.architecture import architecture_warnings
from padless.reports.dry_run import dry_run
from padless.reports.run import Run

Outcome = tuple[Any, Iterable[str]]


def _run(options: Namespace, host: Host) -> Run:
    config = TrainingYaml(options.config, options.overrides, host)
    return config.open(config.roles(options.loader or "train")[0], options.world_size)


def train(options: Namespace, host: Host) -> Outcome:
    host.train(TrainingYaml(options.config, options.overrides, host))
    return None, ()


def prepare(options: Namespace, host: Host) -> Outcome:
    config, stores = TrainingYaml(options.config, options.overrides, host), []
    for role in config.roles(options.loader):
        feed = config.open(role, options.world_size, may_download=True).feed
        for source, store in zip(feed.source_names, feed.prepare(), strict=True):
            counts = {"examples": store.ledger["examples"], "tokens": {key: store.ledger[key] for key in TOKEN_ENTRIES}}
            stores.append({"loader": role, "source": source, "store": str(store.folder), **counts})
    line = "{loader}, {source}: {examples:,} examples, {tokens[read]:,} tokens read, in {store}"
    return {"stores": stores}, (line.format(**each) for each in stores)


def plan(options: Namespace, host: Host) -> Outcome:
    config = TrainingYaml(options.config, options.overrides, host)
    run = config.open(config.roles(options.loader or "train")[0], options.world_size)
    dataset = run.feed.config.dataset
    if not (dataset.is_streamed and any(stream.remote for stream in dataset.stream_keys().values())):
        run.feed.prepare()
    report = dry_run(run, options.rows or (10_000 if options.json else 10))
    report["warnings"] += architecture_warnings(config.get("model") or {}, is_flat=not run.feed.config.is_padded)
    return report, printing.plan_lines(report)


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


def score(options: Namespace, host: Host) -> Outcome:
    keys = ScoringKeys.parse({"answer_pattern": options.answer_pattern, "group_by": options.group_by}, "score")
    scores = score_file(options.predictions, options.metrics, keys)
    return scores, printing.score_lines(scores)


def evaluate(options: Namespace, host: Host) -> Outcome:
    config = TrainingYaml(options.config, options.overrides, host)
    results = host.evaluate(config, options.checkpoint)
    return results, printing.score_lines(results)
