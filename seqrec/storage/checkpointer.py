"""Writes a run's resume state by elapsed time. On a GPU, a write can take longer than an epoch."""

import math
import time

from torch import Tensor

from .run_directory import RunDirectory
from .run_record import RunRecord

# The most training that a killed process can lose, besides its current epoch.
WRITE_INTERVAL_SECONDS = 30.0
# A larger state is written at once, since a copy of it could exhaust the host's memory.
MAX_PENDING_BYTES = 2**28


class Checkpointer:
    """Writes its first state, and then one per interval. It holds the newest in host memory until `flush`."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self.last_write_time = -math.inf
        self.pending: tuple[str, dict[str, Tensor]] | None = None

    def save(self, record: RunRecord, tensors: dict[str, Tensor]) -> None:
        is_large = sum(tensor.nbytes for tensor in tensors.values()) > MAX_PENDING_BYTES
        if is_large or time.monotonic() - self.last_write_time >= WRITE_INTERVAL_SECONDS:
            self.pending = None
            self._write(record.to_json(), tensors)
        else:
            self.pending = record.to_json(), {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

    def flush(self) -> None:
        pending = self.pending
        self.pending = None
        if pending is not None:
            self._write(*pending)

    def _write(self, record_json: str, tensors: dict[str, Tensor]) -> None:
        self.run_directory.save_state(record_json, tensors)
        self.last_write_time = time.monotonic()
