"""The options of the commands that answer a request from a saved model."""

import argparse
from pathlib import Path

from .setting_options import add_settings


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", type=Path, help="a run's directory")
    parser.add_argument("--model", metavar="package.module:Class", help="the class of a custom model")


def add_k_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-k", type=int, default=10, metavar="N", help="items in each list; default: 10")


def add_time_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--at", metavar="TIME", help="when the prediction is for; default: the newest time known")


def add_item_filter_options(parser: argparse.ArgumentParser, name: str, verb: str) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(f"--{name}", metavar="FILE", type=Path, help=f"{verb} the items in this file")
    group.add_argument(f"--{name}-item", action="append", metavar="ID", help=f"{verb} this item; may be repeated")


def add_output_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the output")
    group.add_argument("--out", metavar="FILE", type=Path, help="write all lists to a .csv or .parquet file")
    group.add_argument(
        "--escape-ids", action="store_true", help="in a CSV, put ' before ids that a spreadsheet would run as formulas"
    )
    group.add_argument("--titles", metavar="FILE", type=Path, help="an item file, to add each item's title")
    group.add_argument("--title-column", metavar="NAME", help="the item file's column of titles")
    group.add_argument("--title-id-column", metavar="NAME", help="the item file's column of ids")
    group.add_argument("--title-encoding", metavar="NAME", help="the item file's encoding")
    add_settings(parser, ("device", "backend"))
