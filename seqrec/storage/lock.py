"""One writer at a time in a run directory. The operating system releases the locks of a killed process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import SeqrecError


@contextmanager
def lock_directory(directory: Path, *, is_short: bool) -> Iterator[None]:
    """Other writers wait for a short write. A training run can take hours, so they fail at once instead."""
    queue_lock = FileLock(directory / ".queue.lock")
    writer_lock = FileLock(directory / ".writer.lock")
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(queue_lock)
            stack.enter_context(writer_lock.acquire(timeout=0))
        except Timeout:
            message = f"Another run is writing to {directory}. Wait for it, or choose another directory."
            raise SeqrecError(message) from None
        except OSError as error:
            raise SeqrecError(f"Cannot write to {directory}: {error}") from error
        if not is_short:
            queue_lock.release()
        yield
