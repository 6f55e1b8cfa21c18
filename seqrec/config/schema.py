"""Declares and validates settings. Imports no torch, and pydantic lazily, to keep `seqrec --help` fast."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from difflib import get_close_matches
from functools import cache
from inspect import get_annotations
from typing import Annotated, Any, Literal, NamedTuple, dataclass_transform, get_args, get_origin, get_type_hints

from ..errors import SeqrecError

_TYPE_DESCRIPTIONS = {bool: "a valid boolean", int: "a valid integer", float: "a finite number", str: "a valid string"}
_BOUND_DESCRIPTIONS = {"gt": "greater than", "ge": "at least", "lt": "less than", "le": "at most"}


def setting(default: Any, meaning: str, **bounds: float) -> Any:
    """Declare a field of a model's `Settings`.

    Args:
        default: The default value.
        meaning: The help text of the command-line option.
        **bounds: Limits on the value: `gt`, `ge`, `lt` and `le`.
    """
    return field(default=default, metadata={"meaning": meaning, "bounds": tuple(bounds.items())})


class Declaration(NamedTuple):
    scalar: type  # bool, int, float or str
    several: bool  # the value is a tuple of scalars
    choices: tuple[str, ...]
    meaning: str = ""
    bounds: tuple[tuple[str, float], ...] = ()


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _FrozenDataclass:
    """Every subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        annotated_names = [name for base in cls.__mro__ for name in get_annotations(base)]
        inherited = {name for base in cls.__bases__ for name in getattr(base, "__dataclass_fields__", ())}
        for name in sorted(inherited):
            if name in vars(cls) or annotated_names.count(name) > 1:
                raise TypeError(f"{name} is a setting already. Change its default in the model's `defaults`.")
        dataclass(frozen=True, kw_only=True)(cls)


class Schema(_FrozenDataclass):
    """A group of settings, each an annotated attribute with a default."""

    def __post_init__(self) -> None:
        for name, value in self.check(vars(self)).items():
            object.__setattr__(self, name, value)
        for conflict in self.conflicts():
            raise SeqrecError(conflict)

    def conflicts(self) -> Iterator[str]:
        """Yield an error message for each invalid combination of values."""
        return iter(())

    def idle(self) -> dict[str, str]:
        """Return {name: reason} for the settings that have no effect, given the other values."""
        return {}

    @classmethod
    @cache
    def get_declarations(cls) -> dict[str, Declaration]:
        hints = get_type_hints(cls)
        declarations = {}
        for declared in fields(cls):
            hint = hints[declared.name]
            several = get_origin(hint) is tuple
            hint = get_args(hint)[0] if several else hint
            choices = get_args(hint) if get_origin(hint) is Literal else ()
            scalar = type(choices[0]) if choices else hint
            if scalar not in _TYPE_DESCRIPTIONS or declared.default is MISSING:
                raise SeqrecError(
                    f"The setting {declared.name} needs a default, and one of the types bool, int, float, str, "
                    f"Literal[...] and tuple[..., ...]; its type is {hints[declared.name]!r}."
                )
            declarations[declared.name] = Declaration(scalar, several, choices, **declared.metadata)
        return declarations

    @classmethod
    def check(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Validate each of `values` individually, and return them converted to their declared types."""
        declarations = cls.get_declarations()
        for name in values.keys() - declarations.keys():
            hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, declarations, n=1))
            raise SeqrecError(f"There is no setting {name!r}.{hint}")
        return {name: _validate_value(name, declarations[name], value) for name, value in values.items()}


def reject_unused_settings(names: Iterable[str], reasons: Mapping[str, str]) -> None:
    if messages := [f"{name} would do nothing: {reasons[name]}." for name in names if name in reasons]:
        raise SeqrecError(" ".join(messages))


@cache
def _make_validator(declared: Declaration) -> Any:
    from pydantic import ConfigDict, Field, TypeAdapter

    bounds: dict[str, Any] = dict(declared.bounds)
    annotation: Any = Literal[declared.choices] if declared.choices else Annotated[declared.scalar, Field(**bounds)]
    return TypeAdapter(annotation, config=ConfigDict(strict=True, allow_inf_nan=False))


def _validate_value(name: str, declared: Declaration, value: Any) -> Any:
    from pydantic import ValidationError

    if declared.several:
        if not isinstance(value, list | tuple):
            raise SeqrecError(f"{name} must be a list, not {value!r}.")
        return tuple(_validate_value(name, declared._replace(several=False), element) for element in value)
    # Hyperparameter sweeps often pass NumPy scalars.
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, str):
        value = next((choice for choice in declared.choices if str(choice).lower() == value.lower()), value)
    try:
        return _make_validator(declared).validate_python(value)
    except ValidationError as error:
        requirement = _describe_requirement(declared, error.errors()[0].get("ctx", {}))
        raise SeqrecError(f"{name} must be {requirement}, not {value!r}.") from None


def _describe_requirement(declared: Declaration, violated_bounds: Container[str]) -> str:
    if declared.choices:
        *leading, last = map(repr, declared.choices)
        return f"{', '.join(leading)} or {last}" if leading else last
    for bound, limit in declared.bounds:
        if bound in violated_bounds:
            return f"{_BOUND_DESCRIPTIONS.get(bound, bound)} {limit}"
    return _TYPE_DESCRIPTIONS[declared.scalar]
