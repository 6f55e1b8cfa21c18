"""Lets processes compile in parallel, which is most of a GPU benchmark's time, and then measure one at a time."""

import fcntl
from pathlib import Path


class TimingLock:
    """A file lock, held in shared mode from construction."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("a")
        fcntl.flock(self.file, fcntl.LOCK_SH)

    def acquire_exclusive(self) -> None:
        """Block until no other process compiles or measures. The lock is held until this process exits."""
        fcntl.flock(self.file, fcntl.LOCK_UN)
        fcntl.flock(self.file, fcntl.LOCK_EX)
