"""Shows the progress of a run on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from ..config.settings import Settings
from ..kernels.common.backend import runs_on_triton
from ..runtime.output import escape_text
from ..storage.run_record import RunRecord
from .start import RunData


class Reporter:
    def __init__(self, is_enabled: bool) -> None:
        self.console = Console(stderr=True, quiet=not is_enabled, soft_wrap=True)

    def log(self, *messages: str) -> None:
        for message in messages:
            self.console.print(escape_text(message))

    @contextmanager
    def track_steps(self, label: str) -> Iterator[Callable[[int, int], None] | None]:
        if self.console.quiet or not self.console.is_terminal:
            yield None
            return
        with Progress(console=self.console, transient=True) as bar:
            task = bar.add_task(label, total=None)
            yield lambda completed, total: bar.update(task, completed=completed, total=total)

    def show_start(self, data: RunData, settings: Settings, record: RunRecord) -> None:
        log, split, *_ = data
        self.log(
            *log.notes,
            f"{log.num_users:,} users, {log.num_items:,} items, {log.num_events:,} events. "
            f"{split.untested_user_count:,} users have no held-out target, and are only trained on.",
        )
        if settings.split != "leave_one_out" and not split.by_visit:
            self.log("The log's times do not give its users several visits, so events are held out in their order.")
        if settings.patience == 0:
            self.log(f"{split.validation.num_users:,} users have a validation target. The last epoch will be kept.")
        seen = "removed" if settings.remove_seen else "kept"
        seen = "as validation chooses" if record.validates_remove_seen else seen
        uses_triton = runs_on_triton(torch.device(settings.device), getattr(torch, settings.precision))
        self.log(
            f"{record.model_class.name} at length {settings.max_len}: {settings.loss} loss, {settings.update} update, "
            f"seen items {seen}; {'Triton kernels' if uses_triton else 'PyTorch path'} on {settings.device} in "
            f"{settings.precision}."
        )

    def show_update(self, report: dict[str, Any]) -> None:
        before = report["before"]
        result = f"the model's NDCG@10 on them is {before['test']['ndcg@10']:.4f}" if before else "none can be scored"
        counts = f"{report['new_events']:,} new events and {report['new_items']:,} new items"
        self.log(*report["notes"], f"{counts}. So far, {result}.")

    def show_epoch(self, label: str, entry: dict[str, Any]) -> None:
        columns = [label, *(f"{name} {value:.4f}" for name, value in entry.items() if name.endswith("loss"))]
        if "validation" in entry:
            columns.append(f"validation ndcg@10 {entry['validation']['ndcg@10']:.4f} ({entry['protocol']})")
        self.log("  ".join([*columns, f"{entry['train_seconds']:.1f} s"]))
