"""Parses the arguments and reports errors. A command, and torch with it, is imported only when it runs."""

import argparse
import io
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from .. import __version__
from ..config.settings import EVALUATION_SETTINGS, PRESETS
from ..errors import SeqrecError
from .reading_options import READING_OPTIONS, add_log_options
from .request_options import add_item_filter_options, add_k_option, add_output_options, add_run_options, add_time_option
from .setting_options import add_model_options, add_settings, extend_import_path, get_requested_settings


def build_parser(argv: Sequence[str] = ()) -> argparse.ArgumentParser:
    """The options of `train` depend on its model, so they are complete only if `argv` is that command."""
    parser = argparse.ArgumentParser(prog="seqrec", description="Sequential recommendation on exact Triton kernels.")
    parser.add_argument("--version", action="version", version=f"seqrec {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary.replace("%", "%%"), description=summary, allow_abbrev=False)

    demo = add_command("demo", "train on a small generated log, and show recommendations")
    demo.add_argument("--out", metavar="DIR", type=Path, help="keep the run in this directory")
    add_settings(demo, ("device", "backend", "epochs", "seed"))

    add_log_options(add_command("inspect", "show a log's counts, history lengths, ties and repeats"))

    train = add_command("train", "train a model, and measure it on held-out events")
    add_log_options(train)
    train.add_argument("--items", metavar="FILE", help="a table of item features")
    train.add_argument("--items-id-column", metavar="NAME", help="its column of ids")
    train.add_argument("--items-encoding", metavar="NAME", help="its encoding")
    train.add_argument(
        "--items-column",
        metavar="NAME=KIND",
        action="append",
        help="read its column as category, list, number, vector or text, or skip it; may be repeated",
    )
    train.add_argument("--warm-start", metavar="RUN", type=Path, help="fine-tune this saved model on a newer log")
    train.add_argument("--remove-items", metavar="FILE", type=Path, help="with --warm-start: items to drop")
    train.add_argument("--preset", type=str.lower, choices=PRESETS, help="paper: the authors' settings")
    train.add_argument(
        "--config", metavar="FILE.toml", type=Path, help="the model, the preset and settings; other options override it"
    )
    train.add_argument("--out", metavar="DIR", type=Path, help="the run's directory; default: a new one under runs/")
    train.add_argument("--refit", action="store_true", help="end by training from scratch on all events")
    train.add_argument("--resume", action="store_true", help="continue from the last finished epoch")
    train.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    if argv and argv[0] == "train":
        add_model_options(train, list(argv[1:]))

    evaluate = add_command("evaluate", "measure a saved model on the events that it has not learned from")
    recommend = add_command("recommend", "recommend next items for a log's users")
    rank = add_command("rank", "put given candidates in order for a log's users")
    similar = add_command("similar", "find the items nearest to some items")
    export = add_command("export", "write a saved model as an ONNX graph")
    for subparser in (evaluate, recommend, rank, similar, export):
        add_run_options(subparser)
    for subparser in (evaluate, recommend, rank):
        add_log_options(subparser)
    evaluate.add_argument("--json", action="store_true", help="print all metrics as JSON")
    add_settings(evaluate, (*EVALUATION_SETTINGS, "device", "backend"))
    recommend.add_argument("--user", action="append", metavar="ID", help="only this user; may be repeated")
    recommend.add_argument(
        "--remove-seen",
        action=argparse.BooleanOptionalAction,
        help="leave out a user's earlier items; default: as trained",
    )
    rank.add_argument("--candidates", metavar="FILE", type=Path, required=True, help="a table of users and items")
    similar.add_argument("items", metavar="ID", nargs="+", help="an item")
    export.add_argument("file", metavar="FILE.onnx", type=Path, help="the ids are written beside it")
    export.add_argument("--user-vectors", action="store_true", help="add each user's vector as a third output")
    add_item_filter_options(recommend, "exclude", "leave out")
    for subparser in (recommend, similar):
        add_item_filter_options(subparser, "allow", "offer only")
    for subparser in (recommend, similar, export):
        add_k_option(subparser)
    for subparser in (recommend, rank):
        add_time_option(subparser)
    for subparser in (recommend, rank, similar):
        add_output_options(subparser)

    compare = add_command("compare", "show how runs on one split differ in their test metrics, with 95% intervals")
    compare.add_argument("reference", metavar="RUN", type=Path, help="the directory of the run to compare with")
    compare.add_argument("others", metavar="RUN", type=Path, nargs="+", help="the other runs' directories")
    compare.add_argument("-k", type=int, default=10, metavar="N", help="the metrics' cutoff; default: 10")
    compare.add_argument("--json", action="store_true", help="print the rows as JSON")

    check = add_command("check", "check each op on this machine, and time it beside native PyTorch")
    check.add_argument("--tune", action="store_true", help="time tiles on this GPU first, and keep the fastest")
    add_settings(check, ("device", "backend"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    start_time = time.perf_counter()
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            arguments = build_parser(argv).parse_args(argv)
            arguments.start_time = start_time
            arguments.settings = get_requested_settings(arguments)
            options = vars(arguments)
            arguments.reading = {name: options[name] for name in READING_OPTIONS if options.get(name) is not None}
            extend_import_path(options.get("model"))
            import_module(f".{arguments.command}", __package__).run(arguments)
        finally:
            print(end="", flush=True)
    except SeqrecError as error:
        return _report_error(str(error))
    except KeyboardInterrupt:
        resumable = argv[0] == "train" and not any(word.startswith("--warm-start") for word in argv)
        hint = " Add --resume to continue from the last finished epoch." if resumable else ""
        print(f"\nseqrec: interrupted.{hint}", file=sys.stderr)
        return 130
    except OSError as error:
        # Python must not flush to a failed output again at exit.
        with suppress(io.UnsupportedOperation), open(os.devnull, "w") as null_file:
            os.dup2(null_file.fileno(), sys.stdout.fileno())
        # A pipe breaks when its reader, such as `head`, exits early.
        if not isinstance(error, BrokenPipeError):
            return _report_error(str(error) if error.filename else f"Cannot write the output: {error}")
    return 0


def _report_error(message: str) -> int:
    from ..runtime.output import escape_text

    print(f"seqrec: error: {escape_text(message)}", file=sys.stderr)
    return 2
