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
    """Yield the text of `padless plan`."""
    run, is_measured = plan["run"], plan["examples"] is not None
    # A pair, a group or a chat under `each` is one example of several sequences.
    noun = "example" if is_measured and plan["samples"] != plan["sequences"] else "sequence"
    if plan["is_estimate"]:
        yield f"These figures are estimated from {counted(plan['sampled_rows'], 'row')}. --exact reads them all.\n"
    totals = "" if run["tokens"] is None else f", with {counted(run['samples'], noun)} and {run['tokens']:,} tokens"
    yield f"Steps       {plan['steps_per_epoch']:,} an epoch; {run['steps']:,} for {run['max_duration']}{totals}"
    if is_measured:
        yield from _size_lines(plan, noun)
        yield from _epoch_lines(plan, noun)
    elif plan["stages"][1:]:
        yield from _stage_lines(plan["stages"], plan["stage_shares_of"])
    for warning in plan["warnings"]:
        yield f"\nWarning: {warning}"


def _size_lines(plan: Report, noun: str) -> Iterator[str]:
    rows, other_side = plan["rows"] - plan["rows_of_other_side"], plan["rows_of_other_side"]
    data = f"Data        {counted(plan['samples_in_data'], noun)} from {counted(rows, 'row')}"
    data += f", of which `preprocessing_fn` leaves out {plan['filtered_rows']:,}" if plan["filtered_rows"] else ""
    yield data + (f"; `holdout` gives the other side {counted(other_side, 'row')}" if other_side else "")
    epoch = f"An epoch    {counted(plan['samples'], noun)}"
    epoch += f" of {counted(plan['sequences'], 'sequence')}" if noun == "example" else ""
    epoch += ", drawn as the mix says" if plan["is_mix"] else ""
    yield epoch + (f", in {counted(plan['packs'], 'pack')} that are {plan['fill']:.1%} full" if plan["packing"] else "")
    yield f"Computed    {plan['computed_tokens']:,} tokens, for sequences of {plan['sequence_tokens']:,} in all"
    padding = plan["stock_padding"]
    if padding["default"]:
        to_longest = f"{padding['pad_to_longest']:,} with pad_to_longest"
        yield f"Padding     a stock loader would add {padding['default']:,} tokens, or {to_longest}"
    if plan["world_size"] > 1:
        yield f"Ranks       {plan['world_size']:,}, which are busy for {plan['rank_balance']:.1%} of a step"


def _epoch_lines(plan: Report, noun: str) -> Iterator[str]:
    tokens = plan["tokens"]
    yield "\nTokens of an epoch"
    for name, count in tokens.items():
        yield f"  {name:<10}{count:>16,}{count / max(tokens['read'], 1):>8.1%}"
    yield f"\nThe data's {noun}s, by their tokens"
    most = max(1, *(length_bin["sequences"] for length_bin in plan["lengths"]))
    for length_bin in plan["lengths"]:
        bar = "#" * -(-_BAR_WIDTH * length_bin["sequences"] // most)
        yield f"  {length_bin['from']:>6} - {length_bin['to']:<6}{length_bin['sequences']:>12,}  {bar}".rstrip()
    if len(plan["sources"]) > 1:
        yield f"\n{'Share of tokens, by source':<26}{'asked':>8}{'real':>8}{'passes':>9}"
        for source in plan["sources"]:
            asked = "-" if source["asked_share"] is None else f"{source['asked_share']:.1%}"
            yield f"  {source['name']:<24}{asked:>8}{source['share']:>8.1%}{source['repeats']:>9.2f}"
    if plan["stages"][1:]:
        yield from _stage_lines(plan["stages"], plan["stage_shares_of"])
    if plan["skipped_steps"]:
        left_out = f"{counted(plan['skipped_sequences'], noun)} of {plan['skipped_tokens']:,} tokens"
        yield f"\nSkipped     {counted(plan['skipped_steps'], 'step')}, with {left_out}"
    counts = {fate: plan[f"{fate}_rows"] for fate in ("truncated", "dropped", "skipped")}
    if any(counts.values()):
        yield "\nRows        " + ", ".join(f"{count:,} {fate}" for fate, count in counts.items())
        for note in plan["listed_rows"]:
            yield f"  {note['file']}, row {note['row']}: {note['fate']}: {note['reason']}"
        if (more := sum(counts.values()) - len(plan["listed_rows"])) > 0:
            yield f"  and {more:,} more: --rows N{', with --exact,' * plan['is_estimate']} lists N of them"


def _stage_lines(stages: Sequence[Report], unit: str) -> Iterator[str]:
    yield f"\n{f'Stages, by share of {unit}':<34}{'share':>8}{'passes':>9}"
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
