"""The options of every command that reads a log."""

import argparse
from typing import Any

from ..config.flags import get_flag

READING_OPTIONS: dict[str, dict[str, Any]] = {
    "user_column": {"metavar": "NAME", "help": "the column of users or sessions"},
    "item_column": {"metavar": "NAME", "help": "the column of items"},
    "time_column": {"metavar": "NAME", "help": "the column of times, several as DATE,HOUR, or none for row order"},
    "rating_column": {"metavar": "NAME", "help": "the column of ratings"},
    "kind_column": {"metavar": "NAME", "help": "the column of the events' kinds, such as view, purchase or a rating"},
    "time_format": {"metavar": "FORMAT", "help": "how dates are spelled, such as %%d/%%m/%%Y"},
    "format": {"metavar": "NAME", "help": "the file's format, if it cannot be detected"},
    "encoding": {"metavar": "NAME", "help": "the text's encoding, such as cp1251"},
    "missing_users": {"metavar": "HOW", "help": "drop rows with no user, or keep NA as an id"},
    "min_rating": {"metavar": "X", "type": float, "help": "keep events rated at least this"},
    "k_core": {"metavar": "K", "type": int, "help": "keep users and items with at least K events"},
    "collapse_repeats": {"action": "store_true", "default": None, "help": "count an item repeated in a row once"},
}


def add_log_options(parser: argparse.ArgumentParser) -> None:
    sources = "log files, a directory, a glob, or a data set: ml-100k, ml-1m, ml-20m, amazon-beauty"
    parser.add_argument("data", metavar="DATA", nargs="+", help=sources)
    group = parser.add_argument_group("reading the log")
    for name, options in READING_OPTIONS.items():
        group.add_argument(get_flag(name), **options)
