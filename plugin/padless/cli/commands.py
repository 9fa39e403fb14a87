"""What each command does. Each returns its result for `--json`, and the same as lines of text."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from padless.cli.host import Host
from padless.cli.runs import loader_config, open_run
from padless.cli.saved_runs import has_holdout_of_whole_rows, run_folder, with_history
from padless.cli.training_yaml import TrainingYaml
from padless.config.evaluation import ScoringKeys
from padless.data.examples.encoded import TOKEN_ENTRIES
from padless.data.leaks import check_holdout, files_of
from padless.evaluation.predictions import score_file
from padless.reports import plots, printing, provenance
from padless.reports.architecture import architecture_warnings
from padless.reports.dry_run import dry_run
from padless.reports.loss_files import read_losses
from padless.reports.losses import loss_lines, survey, with_text
from padless.reports.overlap import find_overlap, overlap_lines, overlap_warnings
from padless.reports.run import Run
from padless.reports.stages import stage_report
from padless.util.errors import PadlessError, counted

Outcome = tuple[object, Iterable[str]]
_MOST_ROWS_COMPARED_UNASKED = 1_000_000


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
    config = _yaml(options, host)
    run = _chosen_run(config, options)
    if not _is_remote(run):
        run.dataset.stores()  # Local data is measured unasked.
    report = dry_run(run, options.rows or (10_000 if options.json else 10))
    report["warnings"] += architecture_warnings(config.get("model") or {}, is_flat=not run.config.is_padded)
    if not (options.loader or _is_remote(run)):
        report["warnings"] += _compare_with_eval_loaders(run, config, report["rows"])
    if options.plot:
        plots.plot_plan(report, options.plot)
    return report, printing.plan_lines(report)


def overlap(options: Namespace, host: Host) -> Outcome:
    config = _yaml(options, host)
    training = open_run(config, config.roles("train")[0], 1, may_download=True)
    most_listed = options.rows or (10_000 if options.json else 20)
    report = find_overlap(training, _eval_runs(config, may_download=True), most_listed)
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


def _compare_with_eval_loaders(run: Run, config: TrainingYaml, row_count: int) -> list[str]:
    """Refuse a `holdout` that does not match, and warn of rows that training and evaluation both have."""
    try:
        eval_runs = {role: other for role, other in _eval_runs(config).items() if not _is_remote(other)}
    except PadlessError as error:
        return [f"An eval loader cannot be read: {error}"]
    trained = files_of(loader_config(config, "train"), run.dataset)
    for role, other in eval_runs.items():
        check_holdout(trained, files_of(other.config, other.dataset), f"The loader `{role}`")
    return overlap_warnings(run, eval_runs) if row_count <= _MOST_ROWS_COMPARED_UNASKED else []


def _eval_runs(config: TrainingYaml, *, may_download: bool = False) -> dict[str, Run]:
    roles = [role for role in config.roles(None) if role != "train"]
    return {role: open_run(config, role, 1, may_download=may_download) for role in roles}


def _is_remote(run: Run) -> bool:
    keys = run.config.dataset
    return keys.is_streamed and any(stream.remote for stream in keys.stream_keys().values())
