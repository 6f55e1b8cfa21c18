"""Runs rectools_worker.py in the Python environment that --rectools-python names."""

import json
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

from seqrec import Interactions

from ..case import Measurement, Options
from .adapters import Settings

RECTOOLS = "RecTools"


def time_rectools(options: Options, job: str, model: str, log: Interactions, settings: Settings) -> Measurement:
    """`job` is "epoch", or "recommend" for the top 10 of all users."""
    with tempfile.TemporaryDirectory() as directory:
        events_path = Path(directory, "events.npz")
        np.savez(events_path, users=np.repeat(np.arange(log.num_users), log.lengths), items=log.items)
        worker_options = json.dumps(asdict(settings) | {"job": job, "model": model})
        command = [options.rectools_python, Path(__file__).with_name("rectools_worker.py"), events_path, worker_options]
        result = subprocess.run(command, capture_output=True, text=True, cwd=directory)
    if result.returncode:
        raise RuntimeError(result.stderr[-2000:])
    return Measurement(float(result.stdout.split()[-1]))
