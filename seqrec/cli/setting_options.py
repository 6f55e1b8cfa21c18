"""Settings as command-line options. A model declares its own settings, so the options of `train` need torch."""

import argparse
import os
import sys
from collections.abc import Iterable
from typing import Any

from ..config.file import read_config
from ..config.flags import get_flag
from ..config.schema import Declaration
from ..config.settings import Settings, make_run_settings_class
from ..errors import SeqrecError

# Separates the settings from the other options in argparse's namespace.
_DEST_PREFIX = "settings."


def get_requested_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name.removeprefix(_DEST_PREFIX): value for name, value in vars(arguments).items() if "." in name}


def _add_setting(group: Any, name: str, declaration: Declaration, help_text: str) -> None:
    options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    if declaration.scalar is not bool:
        choices = declaration.choices and "{" + ",".join(map(str, declaration.choices)) + "}"
        metavar = choices or {int: "N", float: "X"}.get(declaration.scalar, "NAME")
        nargs = ("*" if declaration.scalar is str else "+") if declaration.several else None
        options = {"type": declaration.scalar, "metavar": metavar, "nargs": nargs}
    options |= {"dest": _DEST_PREFIX + name, "default": argparse.SUPPRESS, "help": help_text.replace("%", "%%")}
    try:
        group.add_argument(get_flag(name), **options)
    except argparse.ArgumentError as error:
        raise SeqrecError(f"The model's setting {name} needs another name: {get_flag(name)} is taken.") from error


def add_settings(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    group = parser.add_argument_group("settings", "Those left out follow the model, the preset and the log.")
    for name in names:
        declaration = Settings.get_declarations()[name]
        _add_setting(group, name, declaration, declaration.meaning)


def extend_import_path(model: object) -> None:
    """Find a custom model's module in the working directory, as `python -m seqrec` does."""
    if isinstance(model, str) and ":" in model and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def add_model_options(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Add --model and the settings of a run: those of every built-in model, and of the model that `argv` names."""
    from ..models import MODELS, find_model

    model_parser = argparse.ArgumentParser(prog=parser.prog, add_help=False, allow_abbrev=False)
    model_parser.add_argument("--model")
    model_parser.add_argument("--config")
    arguments, _ = model_parser.parse_known_args(argv)
    choice = arguments.model or read_config(arguments.config).get("model")
    extend_import_path(choice)
    model_help = f"{', '.join(MODELS)}, or package.module:Class; default: {find_model(None).name}"
    parser.add_argument("--model", metavar="NAME", default=choice, help=model_help)
    add_settings(parser, Settings.get_declarations())
    declarations: dict[str, dict[str, Declaration]] = {}
    for model_class in [find_model(choice), *MODELS.values()]:
        for name, declaration in make_run_settings_class(model_class.Settings).get_declarations().items():
            if name not in Settings.get_declarations():
                declarations.setdefault(name, {}).setdefault(model_class.name, declaration)
    group = parser.add_argument_group("model-specific settings")
    for name, by_model in declarations.items():
        first, *others = by_model.values()
        is_shared = len(others) >= len(MODELS) - 1 and set(others) == {first}
        help_by_model = "; ".join(f"{model}: {declaration.meaning}" for model, declaration in by_model.items())
        _add_setting(group, name, first, first.meaning if is_shared else help_by_model)
