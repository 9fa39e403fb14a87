"""Reports as plain text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from padless.util.errors import counted
from padless.util.json_value import JsonValue

Report = dict[str, JsonValue]  # An answer, or an entry of one, as `--json` prints it.
_BAR_WIDTH = 40


def harmless(text: str) -> str:
    """Escape what a terminal would obey, and not show."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def plan_lines(plan: Report) -> Iterator[str]:
    run = plan["run"]
    totals = "" if run["tokens"] is None else f": {counted(run['samples'], 'sequence')}, {run['tokens']:,} tokens"
    yield f"Steps       {plan['steps_per_epoch']:,} an epoch; {run['steps']:,} for {run['max_duration']}{totals}"
    if plan["examples"] is not None:
        yield from _epoch_lines(plan)
    for warning in plan["warnings"]:
        yield f"\nWarning: {warning}"


def _epoch_lines(plan: Report) -> Iterator[str]:
    tokens, padding = plan["tokens"], plan["stock_padding"]
    fed = tokens["trained"] + tokens["context"]
    sizes = (counted(plan[f"{noun}s"], noun) for noun in ("row", "example", "sequence"))
    yield f"Data        {', '.join(sizes)} an epoch"
    yield f"Fill        {plan['fill']:.1%} of {counted(plan['packs'], 'pack')} x max_seq_len"
    yield f"Balance     {plan['rank_balance']:.1%} busy, with a world size of {plan['world_size']}"
    yield f"Computed    {plan['computed_tokens']:,} tokens, for {fed:,} fed"
    yield (
        f"Padding     the stock loader would feed {padding['default']:,} tokens of it "
        f"({padding['default'] / (padding['default'] + fed):.0%}), or {padding['pad_to_longest']:,} with pad_to_longest"
    )
    yield "\nTokens of an epoch"
    for name, count in tokens.items():
        yield f"  {name:<10}{count:>16,}{count / tokens['read']:>8.1%}"
    yield "\nLengths"
    most = max(length_bin["sequences"] for length_bin in plan["lengths"])
    for length_bin in plan["lengths"]:
        bar = "#" * -(-_BAR_WIDTH * length_bin["sequences"] // most)
        yield f"  {length_bin['from']:>6} - {length_bin['to']:<6}{length_bin['sequences']:>12,}  {bar}".rstrip()
    if len(plan["sources"]) > 1:
        yield f"\n{'Sources':<26}{'asked':>8}{'real':>8}{'repeats':>9}"
        for source in plan["sources"]:
            asked = "-" if source["asked_share"] is None else f"{source['asked_share']:.1%}"
            yield f"  {source['name']:<24}{asked:>8}{source['share']:>8.1%}{source['repeats']:>9.2f}"
    if plan["stages"][1:]:
        yield from _stage_lines(plan["stages"])
    if plan["skipped_steps"]:
        left_out = f"{counted(plan['skipped_sequences'], 'sequence')} of {plan['skipped_tokens']:,} tokens"
        yield f"\nSkipped     {counted(plan['skipped_steps'], 'step')}, with {left_out}"
    counts = {fate: plan[f"{fate}_rows"] for fate in ("truncated", "dropped", "skipped")}
    counts |= {"flagged": plan["flagged_rows"]} if plan["flagged_rows"] else {}
    if any(counts.values()):
        yield "\nRows        " + ", ".join(f"{count:,} {fate}" for fate, count in counts.items())
        for note in plan["listed_rows"]:
            yield f"  {note['file']}, row {note['row']}: {note['fate']}: {note['reason']}"
        if (more := sum(counts.values()) - len(plan["listed_rows"])) > 0:
            yield f"  and {more:,} more: --rows N lists N of them"


def _stage_lines(stages: Sequence[Report]) -> Iterator[str]:
    yield f"\n{'Stages':<34}{'share':>8}{'repeats':>9}"
    repeats = defaultdict[str, float](float)
    for stage in stages:
        yield f"  steps {stage['first_step']:,} to {stage['last_step']:,}, a batch of {stage['global_batch_size']:,}"
        for source in stage["sources"]:
            repeats[source["name"]] += source["repeats"]
            yield f"    {source['name']:<30}{source['share']:>8.1%}{source['repeats']:>9.2f}"
    if repeats:
        yield "  the whole run"
        yield from (f"    {name:<38}{count:>9.2f}" for name, count in repeats.items())


def _origin(entry: Report) -> str:
    extras = "".join(
        f", {key.replace('_', ' ')} {entry[key]}"
        for key in ("document_id", "file_offset", "pack", "answer")
        if key in entry
    )
    return f"{entry['file']}, row {entry['row']}, tokens {entry['start']} to {entry['end']}{extras}"


def show_lines(entries: Sequence[Report]) -> Iterator[str]:
    """Yield the text of `padless show`. Each line says what it is in a margin, which no data can imitate."""
    for entry in entries:
        yield f"{_origin(entry)}, {entry['trained']} trained".replace("\n", "\\n")
        for part in entry["parts"]:
            margin = "  TRAINED > " if part["trained"] else "  context | "
            yield from (margin + line for line in part["text"].split("\n"))
        yield ""


def find_lines(entries: Sequence[Report]) -> Iterator[str]:
    yield from (f"step {entry['step']} (epoch {entry['epoch']}): {_origin(entry)}" for entry in entries)
    if not entries:
        yield "No step of this run holds it."


def score_lines(scores: Mapping[str, JsonValue], indent: str = "") -> Iterator[str]:
    for name, value in scores.items():
        if isinstance(value, dict):
            yield f"{indent}{name}"
            yield from score_lines(value, indent + "  ")
        else:
            yield f"{indent}{name:<12} {f'{value:.4f}' if isinstance(value, float) else value}"
