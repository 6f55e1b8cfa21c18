"""Plots a run's loss and validation curves."""

from pathlib import Path
from typing import Any


def draw_curves(history: list[dict[str, Any]], metrics: dict[str, Any], path: Path) -> None:
    # Half a second to import, which only the end of a run should pay.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11.5, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name in (name for name in history[0] if name.endswith("loss")):
        left.plot([entry["epoch"] for entry in history], [entry[name] for entry in history], ".-", label=name)
    left.set(title="Training loss", xlabel="epoch")
    left.legend()
    validated = [entry for entry in history if "validation" in entry]
    if validated:
        scores = [entry["validation"]["ndcg@10"] for entry in validated]
        right.plot([entry["epoch"] for entry in validated], scores, ".-", label=metrics["model"])
        for colour, (name, baseline_metrics) in enumerate(metrics["baselines"].items(), 1):
            right.axhline(baseline_metrics["validation"]["ndcg@10"], color=f"C{colour}", linestyle="--", label=name)
        right.axvline(metrics["best_epoch"], color="grey", linestyle=":", label="best epoch")
        right.legend(loc="upper left", bbox_to_anchor=(1, 1))
    right.set(title=f"Validation NDCG@10 ({metrics['protocol']['ranking']} ranking)", xlabel="epoch", ylim=(0, None))
    for axes in (left, right):
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.savefig(path, format="png", dpi=110)
