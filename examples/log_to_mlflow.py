"""Logs a run's settings, epochs, metrics and model to MLflow, at $MLFLOW_TRACKING_URI.

python examples/log_to_mlflow.py events.csv
"""

import sys
from tempfile import TemporaryDirectory
from typing import Any

import mlflow

import seqrec


def log_metrics(prefix: str, metrics: dict[str, float], epoch: int | None = None) -> None:
    # MLflow does not allow @ in a metric name.
    mlflow.log_metrics({f"{prefix}_{name.replace('@', '_at_')}": value for name, value in metrics.items()}, step=epoch)


def log_epoch(entry: dict[str, Any]) -> None:
    log_metrics("train", {"loss": entry["loss"]}, entry["epoch"])
    log_metrics("validation", entry.get("validation", {}), entry["epoch"])


with mlflow.start_run() as run, TemporaryDirectory() as run_directory:
    model = seqrec.Recommender(epochs=3).fit(sys.argv[1], out=run_directory, on_epoch=log_epoch)
    mlflow.log_params(model.metrics["settings"])
    log_metrics("test", model.metrics["test"])
    mlflow.log_artifacts(run_directory, "model")
