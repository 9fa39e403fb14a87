"""The `padless` command. It imports nothing heavy until the arguments are read."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Sequence

from padless.cli.host import Host
from padless.reports.printing import harmless
from padless.util.errors import PadlessError, log
from padless.util.secrets import name_without_secrets, strip_all_logs, strip_error, without_secrets


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _step_range(text: str) -> range:
    """Read `N`, or `N:M` with both ends included. Either end may be left out."""
    first, separator, last = text.replace("-", ":").partition(":")
    if not separator:
        step = _positive(first)
        return range(step, step + 1)
    stop = _positive(last) + 1 if last else sys.maxsize
    return range(_positive(first or "1"), stop)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("padless", description="Prepare and question the data of a Foundry training YAML.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, purpose: str, *, has_config: bool = True, has_loader: bool = True
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        subparser.add_argument("--json", action="store_true", help="print JSON")
        if has_config:
            subparser.add_argument("config", help="the training YAML")
            subparser.add_argument(
                "overrides", nargs="*", default=[], metavar="key=value", help="as Foundry takes them"
            )
        if has_config and has_loader:
            subparser.add_argument("--loader", help="train, eval, or an eval loader's label")
            subparser.add_argument("--world-size", type=_positive, default=1, metavar="N", help="the number of ranks")
        return subparser

    command("train", "Train on plain Composer. Start it as `composer -m padless train`.", has_loader=False)
    command("prepare", "Tokenise the data ahead of training.")
    plan = command("plan", "Check a run, and count its steps and tokens, without training.")
    plan.add_argument("--exact", action="store_true", help="tokenise all of lazy or streamed data, not a sample")
    plan.add_argument("--rows", type=_positive, metavar="N", help="list this many truncated, dropped and skipped rows")
    plan.add_argument("--plot", metavar="FILE", help="draw lengths, what is truncated, and the mix over time")
    show = command("show", "List the sequences of a step.")
    show.add_argument("--step", type=int, required=True, metavar="N", help="from 1, across epochs")
    find = command("find", "List the steps that hold a row or a text.")
    find.add_argument("--file", type=name_without_secrets, help="the file of --row, if there are several")
    query = find.add_mutually_exclusive_group(required=True)
    query.add_argument("--row", type=_positive, help="from 1; in a file of lines, the line")
    query.add_argument("--text", help="words that the model is fed, exactly")
    query.add_argument("--document", metavar="ID", help="a row's `id`, or an id in a token array's sidecar")
    losses = command("losses", "List the rows whose loss was furthest above their step's.", has_loader=False)
    losses.add_argument("--source", metavar="NAME", help="only this source")
    losses.add_argument(
        "--steps", "--step", type=_step_range, default=range(1, sys.maxsize), metavar="N[:M]", help="both ends included"
    )
    losses.add_argument("--rows", type=_positive, metavar="N", help="list this many")
    losses.add_argument("--plot", metavar="FILE", help="draw the loss of each source over the run")
    for subparser in (plan, show, find, losses):
        subparser.add_argument(
            "--checkpoint", help="take the run's history from this, not from the monitor's order file"
        )
    overlap = command("overlap", "List repeated rows, and eval rows that are in the training data.", has_loader=False)
    overlap.add_argument("--rows", type=_positive, metavar="N", help="list this many of each")
    evaluate = command(
        "evaluate", "Run the eval loaders and padless_generation_eval on a checkpoint.", has_loader=False
    )
    evaluate.add_argument("--checkpoint", help="Composer's, or a Hugging Face folder; without it, the YAML's model")
    rows = command("score-rows", "Write each row's log-probabilities or rewards, as JSON Lines.", has_loader=False)
    rows.add_argument("--output", required=True, metavar="FILE")
    rows.add_argument(
        "--loader", help="train, eval, or an eval loader's label; by default the eval loaders, or else train"
    )
    rows.add_argument("--checkpoint", help="Composer's, or a Hugging Face folder; without it, the YAML's model")
    rows.add_argument("--without-stop-token", action="store_true", help="leave the token that ends an answer out")
    score = command("score", "Score a predictions file.", has_config=False)
    score.add_argument("predictions")
    score.add_argument("--metrics", nargs="+", metavar="NAME", help="default: token_f1, exact_match and the file's own")
    score.add_argument("--answer-pattern", metavar="REGEX", help="score only its last match")
    score.add_argument("--group-by", metavar="FIELD", help="a field of the metadata")
    return parser


class _WarningPrinter(logging.Handler):
    """This handler prints warnings with their control characters escaped, since they may quote the data."""

    def emit(self, record: logging.LogRecord) -> None:
        print(harmless(f"padless: {record.getMessage()}"), file=sys.stderr)


def _parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    # argparse stops collecting overrides at a flag, and leaves the later ones over.
    options, left_over = parser.parse_known_args(arguments)
    takes_overrides = hasattr(options, "overrides")
    has_unknown_flag = any(argument.startswith("-") for argument in left_over)
    if has_unknown_flag or (left_over and not takes_overrides):
        parser.error(f"unrecognized arguments: {without_secrets(' '.join(left_over))}")
    options.overrides = [*getattr(options, "overrides", ()), *left_over]
    return options


def main(arguments: Sequence[str] | None, host: Host) -> int:
    """Run the command in `arguments`, or else the process's own, and return its exit status."""
    options = _parse_arguments(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    strip_all_logs()
    warning_printer = _WarningPrinter()
    log.addHandler(warning_printer)
    log.propagate = options.command != "train"  # Composer sets up a handler that would print each warning again.
    try:
        from padless.cli import commands

        result, lines = getattr(commands, options.command.replace("-", "_"))(options, host)
        if os.environ.get("RANK", "0") == "0" and result is not None:
            text = json.dumps(result, indent=2) if options.json else harmless("\n".join(lines))
            print(text, flush=True)
    except PadlessError as error:
        print(harmless(f"padless: {error}"), file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has gone, and Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        strip_error(error)
        raise
    finally:
        log.removeHandler(warning_printer)
        log.propagate = True
    return 0
