"""A run's directory: the resume state, the saved model and its reports."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..errors import SeqrecError
from ..runtime.files import remove_partial_writes, write_atomically, write_text
from . import format1
from .bundle import DESCRIPTION_FILE, ModelBundle, save_bundle
from .curves import draw_curves
from .formats import check_format_version, report_damage, unshare_tensors
from .lock import lock_directory


class RunDirectory:
    """The reports beside a saved model always belong to that model."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_path = path / "resume" / "state.safetensors"
        self._report_paths = [path / name for name in ("metrics.json", "history.jsonl", "curves.png")]
        self._pending_history_path = self.state_path.with_name("history.jsonl")

    def has_run(self) -> bool:
        return any(path.exists() for path in (self.state_path, self.path / DESCRIPTION_FILE, *self._report_paths))

    @contextmanager
    def _lock(self, *, is_short: bool) -> Iterator[None]:
        with lock_directory(self.path, is_short=is_short):
            remove_partial_writes(self.path)
            remove_partial_writes(self.state_path.parent)
            yield

    @contextmanager
    def open_run(self, resume: bool, overwrite: bool) -> Iterator[dict[str, Any] | None]:
        """Lock the directory, and yield the stored record to resume from, if any."""
        if resume and overwrite:
            raise SeqrecError(f"Choose resume or overwrite for {self.path}, not both.")
        with self._lock(is_short=False):
            stored = self.read_record() if resume else None
            if stored is None and self.has_run() and not overwrite:
                hint = "It has no state to resume from" if resume else "Continue it with resume=True (--resume)"
                raise SeqrecError(
                    f"{self.path} already holds a run. {hint}; replace it with overwrite=True (--overwrite), "
                    "or choose another directory."
                )
            yield stored

    def read_record(self) -> dict[str, Any] | None:
        """Return the argument of `RunRecord.from_stored`, or None if there is no resume state."""
        if not self.state_path.exists():
            return None
        with report_damage(f"The resume state {self.state_path}"):
            self.state_path.open("rb").close()  # safe_open would report a denied permission as a missing file
            with safe_open(self.state_path, "pt") as file:
                stored = json.loads(file.metadata()["run"])
            check_format_version(stored["format_version"], self.state_path)
        return stored

    def read_tensors(self) -> dict[str, Tensor]:
        tensors = load_file(self.state_path)
        format1.add_optimizer_state(tensors)
        return tensors

    def save_state(self, record_json: str, tensors: dict[str, Tensor]) -> None:
        """The record and the tensors share one file, so that they are always consistent."""
        with write_atomically(self.state_path) as temporary:
            save_file(unshare_tensors(tensors), temporary, {"run": record_json})
        has_model = (self.path / DESCRIPTION_FILE).exists()
        history_path = self._pending_history_path if has_model else self.path / "history.jsonl"
        write_text(history_path, _to_json_lines(json.loads(record_json)["history"]))

    def save_results(self, bundle: ModelBundle, *, keep_state: bool = True) -> None:
        """Write everything first. Then remove the old reports, switch the model, and add the new reports."""
        with ExitStack() as stack:
            metrics, history, curves = (stack.enter_context(write_atomically(path)) for path in self._report_paths)
            metrics.write_text(json.dumps(bundle.metrics, indent=2) + "\n", "utf-8")
            history.write_text(_to_json_lines(bundle.history), "utf-8")
            draw_curves(bundle.history, bundle.metrics, curves)
            with save_bundle(bundle, self.path):
                for path in (*self._report_paths, self._pending_history_path):
                    path.unlink(missing_ok=True)
                if not keep_state:
                    self.state_path.unlink(missing_ok=True)

    def save_model(self, bundle: ModelBundle, overwrite: bool) -> None:
        """Save a model that was trained elsewhere. Any resume state here belongs to another run, and is removed."""
        with self._lock(is_short=True):
            if self.has_run() and not overwrite:
                raise SeqrecError(
                    f"{self.path} already holds a run. Replace it with overwrite=True, or choose another directory."
                )
            self.save_results(bundle, keep_state=False)


def _to_json_lines(history: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(entry) + "\n" for entry in history)
