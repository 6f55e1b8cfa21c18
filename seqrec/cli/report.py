"""Metrics on the terminal."""

from typing import Any

from ..runtime.output import escape_text, show_table


def show_metrics(metrics: dict[str, Any], cutoffs: tuple[int, ...] = (10,)) -> None:
    protocol = metrics["protocol"]
    # With one target a visit, recall is HR.
    has_several_targets = any(counts["events"] > counts["visits"] for counts in metrics.get("targets", {}).values())
    accuracy = ("hr", *["recall"] * has_several_targets, "ndcg", "mrr")
    names = [f"{name}@{k}" for name in (*accuracy, "coverage", "novelty", "long_tail") for k in cutoffs]
    network_only = {"network_alone": metrics["network"]} if "network" in metrics else {}
    rows: list[dict[str, object]] = [
        {"events": part, "model": model} | {name: results[part].get(name, "") for name in names}
        for part in ("validation", "test")
        if metrics.get(part)
        for model, results in ({metrics["model"]: metrics} | network_only | metrics["baselines"]).items()
    ]
    seen = "removed" if protocol["remove_seen"] else "kept"
    title = f"{protocol['split']} split, {protocol['ranking']} ranking, seen items {seen}"
    title += ", told each target's time" * bool(protocol.get("request_time"))
    show_table(rows, title if rows else "No history is long enough to hold events out, so nothing was measured.")
    # A run that an older seqrec evaluated has none.
    if intervals := metrics.get("intervals", {}).get("test"):
        shown = (f"{name}@{k}" for name in ("hr", "ndcg") for k in cutoffs)
        parts = (f"{name} {intervals[name][0]:.4f} to {intervals[name][1]:.4f}" for name in shown)
        print(f"95% intervals of the model's test metrics: {', '.join(parts)}.")
    for note in metrics.get("notes", ()):
        print(escape_text(note))
