"""What each command does. Each returns its result for `--json`, and the same as lines of text."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from padless.cli.host import Host
from padless.cli.runs import open_run
from padless.cli.saved_runs import has_holdout_of_whole_rows, run_folder, with_history
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import ScoringKeys
from padless.data.examples.encoded import TOKEN_ENTRIES
from padless.evaluation.predictions import score_file
from padless.reports import plots, printing, provenance
from padless.reports.loss_files import read_losses
from padless.reports.losses import loss_lines, survey, with_text
from padless.reports.overlap import find_overlap, overlap_lines
from padless.reports.run import Run
from padless.reports.stages import stage_report
from padless.util.errors import PadlessError, counted

Outcome = tuple[object, Iterable[str]]


def train(options: Namespace, host: Host) -> Outcome:
    host.train(_yaml(options, host))
    return None, ()


def prepare(options: Namespace, host: Host) -> Outcome:
    config, entries, lines = _yaml(options, host), [], []
    for role in config.roles(options.loader):
        dataset = open_run(config, role, options.world_size, may_download=True).dataset
        for source, store in zip(dataset.names, dataset.stores(), strict=True):
            examples, tokens = store.counts["examples"], {key: store.counts[key] for key in TOKEN_ENTRIES}
            folder = str(store.folder)
            entries.append({"loader": role, "source": source, "store": folder, "examples": examples, "tokens": tokens})
            lines.append(
                f"{role}, {source}: {counted(examples, 'example')}, {tokens['read']:,} tokens read, in {folder}"
            )
    return {"stores": entries}, lines


def plan(options: Namespace, host: Host) -> Outcome:
    from padless.cli import plan as planning  # It imports torch, which the other reports do without.

    config, most_listed = _yaml(options, host), options.rows or (10_000 if options.json else 10)
    report = planning.plan(
        config, options.loader, options.world_size, options.checkpoint, most_listed, is_exact=options.exact
    )
    if options.plot:
        plots.plot_plan(report, options.plot)
    return report, printing.plan_lines(report)


def overlap(options: Namespace, host: Host) -> Outcome:
    config = _yaml(options, host)
    training = open_run(config, config.roles("train")[0], 1, may_download=True)
    most_listed = options.rows or (10_000 if options.json else 20)
    roles = [role for role in config.roles(None) if role != "train"]
    evaluations = {role: open_run(config, role, 1, may_download=True) for role in roles}
    report = find_overlap(training, evaluations, most_listed)
    return report, overlap_lines(report)


def show(options: Namespace, host: Host) -> Outcome:
    entries = provenance.show(_chosen_run(_yaml(options, host), options), options.step)
    return entries, printing.show_lines(entries)


def find(options: Namespace, host: Host) -> Outcome:
    run = _chosen_run(_yaml(options, host), options)
    if options.row is not None:
        entries = provenance.find_row(run, options.file, options.row)
    elif options.text is not None:
        entries = provenance.find_text(run, options.text, options.file)
    else:
        entries = provenance.find_document(run, options.document)
    return entries, printing.find_lines(entries)


def losses(options: Namespace, host: Host) -> Outcome:
    config = _yaml(options, host)
    folder = run_folder(config)
    if not folder:
        raise PadlessError(
            f"{options.config} does not say where the run saves. Add save_folder=FOLDER or run_name=NAME."
        )
    run = with_history(open_run(config, config.roles("train")[0], 1), config, options.checkpoint, has_trained=True)
    tables = read_losses(folder, run.config.dataset.cache, options.steps)
    most_listed = options.rows or (1000 if options.json else 10)
    highest, by_source = survey(tables, options.source, most_listed, are_of_groups=run.dataset.keeps_groups_whole)
    if options.plot:
        last_step = max(int(sums[:, 0].max(initial=1)) for sums in by_source.values())
        plots.plot_losses(by_source, stage_report(run, last_step), options.plot)
    entries = with_text(run, highest)
    return entries, loss_lines(entries)


def score(options: Namespace, host: Host) -> Outcome:
    sys.path.append(os.getcwd())  # As for the other commands, so that a metric can be `module:function`.
    keys = ScoringKeys.parse({"answer_pattern": options.answer_pattern, "group_by": options.group_by}, "score")
    scores = score_file(options.predictions, options.metrics, keys)
    return scores, printing.score_lines(scores)


def evaluate(options: Namespace, host: Host) -> Outcome:
    config = _yaml(options, host)
    if options.checkpoint and has_holdout_of_whole_rows(config, options.checkpoint):
        config = TrainingYaml(options.config, [*options.overrides, *_holdouts_of_whole_rows(config)], host)
    results = host.evaluate(config, options.checkpoint)
    return results, printing.score_lines(results)


def score_rows(options: Namespace, host: Host) -> Outcome:
    from padless.cli import score_rows as scoring  # It imports the model, which no report needs.

    output, counts_stop_token = Path(options.output).expanduser(), not options.without_stop_token
    config = _yaml(options, host)
    counts = scoring.score_rows(config, options.loader, options.checkpoint, output, counts_stop_token=counts_stop_token)
    lines = [f"Wrote the scores of {counted(counts['rows'], 'row')} to {output}."]
    lines += [
        f"{fate.capitalize()}: {counted(count, 'row')}, whose `reason` says why."
        for fate, count in counts.items()
        if fate != "rows"
    ]
    return {"output": str(output), **counts}, lines


def _holdouts_of_whole_rows(config: TrainingYaml) -> Iterator[str]:
    """Yield the overrides with which every loader sets aside the rows that an earlier checkpoint did."""
    yield "train_loader.dataset.holdout_by=all"
    key = "eval_loader" if config.get("eval_loader") else "eval_loaders"
    loaders = config.get(key) or []
    by_key = (
        {f"{key}.{index}": loader for index, loader in enumerate(loaders)}
        if isinstance(loaders, list)
        else {key: loaders}
    )
    for where, loader in by_key.items():
        dataset = loader.get("dataset") or {}
        if (dataset.get("holdout") or dataset.get("sources")) and not dataset.get("holdout_by"):
            yield f"{where}.dataset.holdout_by=all"


def _yaml(options: Namespace, host: Host) -> TrainingYaml:
    return TrainingYaml(options.config, options.overrides, host)


def _chosen_run(config: TrainingYaml, options: Namespace) -> Run:
    run = open_run(config, config.roles(options.loader or "train")[0], options.world_size)
    return with_history(run, config, options.checkpoint)
