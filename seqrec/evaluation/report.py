"""Assembles a model's metrics, the baselines' metrics, and the notes that a reader needs to interpret them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..config.settings import CUT_SETTINGS, Settings
from ..cooccurrence.features import Cooccurrence
from ..data.histories import Histories
from ..data.interactions import Interactions
from ..data.targets import Targets
from ..models import SequenceModel
from .baselines import Baselines
from .evaluator import Evaluator
from .metrics import Evaluation, UserMetrics


class HeldOutSet(NamedTuple):
    """The validation set or the test set."""

    evaluator: Evaluator
    baselines: Baselines
    observed: Histories  # the events that the time-dependent baselines may count
    cooccurrence: Cooccurrence | None


def describe_protocol(settings: Settings, by_visit: bool) -> dict[str, Any]:
    split = "leave_one_out" if settings.split == "last_visit" and not by_visit else settings.split
    protocol = {"split": split, "ranking": settings.protocol, "remove_seen": settings.remove_seen}
    names = ["request_time", "target_kinds", *(name for name in CUT_SETTINGS if name not in settings.idle())]
    return protocol | {name: value for name in names if (value := getattr(settings, name))}


def count_targets(log: Interactions, targets: Targets) -> dict[str, Any]:
    """`tied_share` is the share of visits that are predicted from an event with the same time."""
    last = targets.histories.starts + targets.histories.lengths - 1
    tie_count = 0 if log.times is None else int(np.count_nonzero(log.times[last] == log.times[last + 1]))
    visits = len(targets.users)
    return {"visits": visits, "events": int(targets.visits.lengths.sum()), "tied_share": tie_count / max(visits, 1)}


def build_report(
    model: SequenceModel, sets: Mapping[str, HeldOutSet], sizes: Mapping[str, dict[str, Any]]
) -> tuple[dict[str, Any], UserMetrics]:
    """Return the report, and the model's per-user test metrics.

    `sets` and `sizes` are keyed by "validation" and "test". `sizes` come from `count_targets`.
    """
    report: dict[str, Any] = {part: {} for part in sizes} | {"baselines": {}, "intervals": {}, "targets": dict(sizes)}
    per_user: UserMetrics = {}
    for part, (evaluator, baselines, observed, cooccurrence) in sets.items():
        variants = [(features, evaluator.settings.remove_seen) for features in dict.fromkeys([cooccurrence, None])]
        result, *network_only = evaluator.evaluate_variants(model, variants, describe_lists=True)
        per_user = result.per_user if part == "test" else per_user
        _add_evaluation(report, (), part, result)
        for network_result in network_only:
            _add_evaluation(report, ("network",), part, network_result)
        for name, baseline_result in evaluator.evaluate_baselines(baselines, observed).items():
            _add_evaluation(report, ("baselines", name), part, baseline_result)
    ndcg = report["test"].get("ndcg@10", 0)
    baseline_ndcgs = {name: parts["test"]["ndcg@10"] for name, parts in report["baselines"].items() if "test" in parts}
    better = sorted((name for name in baseline_ndcgs if baseline_ndcgs[name] > ndcg), key=lambda x: -baseline_ndcgs[x])
    notes = []
    if better:
        names = ", ".join(f"{name} ({baseline_ndcgs[name]:.4f})" for name in better)
        notes.append(f"{model.name} ({ndcg:.4f}) loses to {names} in test NDCG@10.")
    if model.settings.request_time:
        notes.append("The model was told each target's time. Do not compare it with a model that was not.")
    if share := sizes["test"]["tied_share"]:
        notes.append(
            f"{share:.1%} of the test targets are predicted from an event with the same time. "
            "Their metrics depend on the order of ties."
        )
    return report | {"beaten_by": better, "notes": notes}, per_user


def _add_evaluation(report: dict[str, Any], path: tuple[str, ...], part: str, evaluation: Evaluation) -> None:
    """Store the means under `path` and `part`, and a test set's intervals under the same keys in "intervals"."""
    _get_section(report, path)[part] = evaluation.compute_means()
    if part == "test":
        _get_section(report, ("intervals", *path))[part] = evaluation.compute_intervals()


def _get_section(report: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    for key in path:
        report = report.setdefault(key, {})
    return report
