"""The built-in models, and the lookup of a model class by name."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from ..config.schema import reject_unused_settings
from ..config.settings import Settings, make_run_settings_class
from ..errors import SeqrecError
from .base import SequenceModel

# Importing a model here registers it as built in, under its `name`.
from .bert4rec import BERT4Rec as BERT4Rec
from .cadirec import CaDiRec as CaDiRec
from .hstu import HSTU as HSTU
from .sasrec import SASRec as SASRec

MODELS: dict[str, type[SequenceModel]] = {
    model_class.name: model_class
    for model_class in globals().values()
    if isinstance(model_class, type) and issubclass(model_class, SequenceModel) and model_class is not SequenceModel
}
ModelChoice = str | type[SequenceModel]  # a built-in name, "package.module:Class", or a class


def find_model(choice: ModelChoice | None) -> type[SequenceModel]:
    """Return the model class; None selects the default. Imports the module in `choice`, so that must be user input."""
    candidate: object = SASRec if choice is None else choice
    if isinstance(choice, str):
        try:
            candidate = pkgutil.resolve_name(choice) if ":" in choice else MODELS.get(choice.lower())
        except (ImportError, AttributeError, ValueError) as error:
            raise SeqrecError(f"Cannot import the model {choice!r}: {error}") from error
    if not (isinstance(candidate, type) and issubclass(candidate, SequenceModel)) or candidate is SequenceModel:
        raise SeqrecError(
            f"model must be one of {', '.join(MODELS)}, or a subclass of seqrec.models.SequenceModel, given as the "
            f"class or as package.module:Class, not {choice!r}."
        )
    return candidate


def get_class_path(model_class: type[SequenceModel]) -> str | None:
    """Return "module:Class" for a custom model, and None for a built-in one."""
    return None if model_class in MODELS.values() else f"{model_class.__module__}:{model_class.__qualname__}"


def resolve_stored_model(name: str, class_path: str | None, choice: ModelChoice | None) -> type[SequenceModel]:
    """Return the class of a stored model. Imports only `choice`, never the stored `class_path`."""
    if class_path is None and name not in MODELS:
        raise SeqrecError(f"This seqrec has no model {name!r}. Upgrade seqrec.")
    if choice is None:
        if class_path is None:
            return MODELS[name]
        raise SeqrecError(
            f"The stored model {name!r} is not built in, and loading imports no code. It was trained as {class_path}. "
            "Pass that class as model=Class (--model package.module:Class)."
        )
    model_class = find_model(choice)
    if model_class.name != name or (get_class_path(model_class) is None) != (class_path is None):
        raise SeqrecError(
            f"Cannot use model {get_class_path(model_class) or model_class.name!r}: the stored one is {name!r}"
            + (f", trained as {class_path}." if class_path else ", which is built in.")
        )
    return model_class


def _get_foreign_settings(model_class: type[SequenceModel]) -> dict[str, str]:
    """Return {name: reason} for the settings of built-in models that `model_class` lacks."""
    owners: dict[str, list[str]] = {}
    for other_class in MODELS.values():
        for name in other_class.Settings.get_declarations().keys() - model_class.Settings.get_declarations().keys():
            owners.setdefault(name, []).append(other_class.name)
    return {name: f"it belongs to {' and '.join(names)}, not to {model_class.name}" for name, names in owners.items()}


def check_settings(model_class: type[SequenceModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate each run setting in `values` individually, and return them converted to their declared types."""
    reject_unused_settings(values, _get_foreign_settings(model_class))
    return make_run_settings_class(model_class.Settings).check(values)


def parse_stored_settings(model_class: type[SequenceModel], stored: Mapping[str, Any]) -> Settings:
    """Parse stored settings, which may include unused settings and those of other models."""
    foreign = _get_foreign_settings(model_class)
    values = {name: value for name, value in stored.items() if name not in foreign}
    return make_run_settings_class(model_class.Settings)(**check_settings(model_class, values))


def get_active_settings(model_class: type[SequenceModel], settings: Settings) -> dict[str, Any]:
    """Return the settings that have an effect, which another run accepts as input."""
    unused = model_class.get_unused_settings(settings)
    return {name: value for name, value in vars(settings).items() if name not in unused}
