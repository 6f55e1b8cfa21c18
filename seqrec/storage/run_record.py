"""The progress of a run. Together with the trainer's tensors, it is the resume state."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from ..config.settings import Settings
from ..data.interactions import Interactions
from ..data.splits import Split, split_log
from ..models import ModelChoice, SequenceModel, get_class_path, parse_stored_settings, resolve_stored_model
from . import format1
from .formats import FORMAT_VERSION

# The fields whose stored names differ.
_STORED_NAMES = {"fingerprint": "data", "validates_remove_seen": "seen_in_doubt", "averaged_steps": "steps"}


@dataclass
class RunRecord:
    model_class: type[SequenceModel]
    preset: str
    settings: Settings  # with "auto" unresolved, since a run may resume on another machine
    fingerprint: str
    refit: bool
    validates_remove_seen: bool = False  # validation ranks with and without the seen items, and chooses
    split_notes: list[str] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    refit_history: list[dict[str, Any]] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)  # filled before the refit starts
    averaged_steps: int = 0  # in the moving average of the weights
    begun_in_format: int = FORMAT_VERSION

    def to_json(self) -> str:
        stored = {_STORED_NAMES.get(name, name): value for name, value in vars(self).items()}
        stored |= {"model": self.model_class.name, "model_class": get_class_path(self.model_class)}
        stored |= {"settings": asdict(self.settings), "format_version": FORMAT_VERSION}
        return json.dumps({name: value for name, value in stored.items() if value is not None})

    @classmethod
    def from_stored(cls, stored: dict[str, Any], choice: ModelChoice | None) -> "RunRecord":
        field_names = {stored_name: name for name, stored_name in _STORED_NAMES.items()}
        values = {field_names.get(name, name): value for name, value in stored.items()}
        values.setdefault("begun_in_format", values["format_version"])
        if values.pop("format_version") == 1:
            format1.add_recall(values["metrics"])
        values["model_class"] = resolve_stored_model(values.pop("model"), values.get("model_class"), choice)
        values["settings"] = parse_stored_settings(values["model_class"], values["settings"])
        return cls(**values)

    @property
    def requires_min_hits(self) -> bool:
        """A run of format 1 holds the weights of its best epoch, however few hits that had."""
        return self.begun_in_format > 1

    def iter_splits(self, log: Interactions) -> Iterator[tuple[Interactions, Split]]:
        """Yield the forms of `log` that this run may have started on, each with its split."""
        if self.begun_in_format == 1:
            yield from format1.iter_splits(log, self.settings)
        else:
            yield log, split_log(log, self.settings)
