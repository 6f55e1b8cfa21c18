"""Reproduces the results in docs/accuracy.md. An interrupted run resumes.

python -m benchmarks.accuracy NAME ... --ml1m FILE --beauty FILE ... [--epochs N]

A NAME is a run below, or a group: published, large, visits, hstu, contrast, paper, ablations or lengths.
"""

import argparse
from pathlib import Path
from typing import Any

from seqrec import Recommender
from seqrec.runtime.output import show_table

from .datasets import PAPER_DATASETS, VISIT_DATASETS, read_dataset

Runs = dict[str, tuple[str, dict[str, Any]]]  # name: (dataset, arguments of Recommender)

_PAPER = {"preset": "paper", "protocol": "uniform100"}
_HSTU = {"model": "hstu", "preset": "paper"}
_CADIREC = {"model": "cadirec", "counts": False}
_SUBSET = {"epochs": 8, "counts": False}
_ABLATIONS = {
    "no-positions": {"positions": "none"},
    "untied": {"tied": False},
    "no-residuals": {"residuals": False},
    "no-dropout": {"dropout": 0, "attention_dropout": 0},
    **{f"{blocks}-blocks": {"blocks": blocks} for blocks in (0, 1, 3)},
    "2-heads": {"heads": 2},
}
GROUPS: dict[str, Runs] = {
    "published": {
        **{f"beauty-{seed}": ("beauty", {"seed": seed}) for seed in range(3)},
        **{f"beauty-features-{seed}": ("beauty_timed", {"seed": seed}) for seed in range(3)},
        "ml1m": ("ml1m", {}),
        "ml1m-512": ("ml1m", {"max_len": 512}),
        "ml1m-bert4rec": ("ml1m", {"model": "bert4rec"}),
        "ml1m-timed": ("ml1m_timed", {}),
        "ml1m-request-time": ("ml1m_timed", {"request_time": True}),
        "games": ("games", {}),
    },
    "large": {
        "books": ("books", {}),
        "books-small-batch": ("books", {"batch_size": 200}),
        **{f"books-subset-{update}": ("books_subset", _SUBSET | {"update": update}) for update in ("rows", "dense")},
        "ml20m": ("ml20m", {}),
    },
    "visits": {dataset: (dataset, {}) for dataset in VISIT_DATASETS},
    "hstu": {
        "hstu-no-bias": ("ml1m_timed", _HSTU | {"time_bias": False}),
        "hstu-time-bias": ("ml1m_timed", _HSTU | {"request_time": True}),
    },
    "contrast": {
        "cadirec": ("beauty", _CADIREC),
        "cadirec-no-contrast": ("beauty", _CADIREC | {"contrast_weight": 0}),
        "cadirec-ce": ("beauty", _CADIREC | {"loss": "ce"}),
        "cadirec-one-negative": ("beauty", _CADIREC | {"negatives": 1}),
        "sasrec-bce": ("beauty", {"counts": False, "loss": "bce", "negatives": 16}),
    },
    "paper": {"paper-ml1m": ("ml1m", _PAPER), "paper-games": ("games", _PAPER)},
    "ablations": {f"{name}-games": ("games", _PAPER | change) for name, change in _ABLATIONS.items()},
    "lengths": {f"length-{length}": ("ml1m", _PAPER | {"max_len": length}) for length in (50, 500)},
}
_RUNS = {name: run for runs in GROUPS.values() for name, run in runs.items()}


def _get_file_options(dataset: str) -> tuple[str, ...]:
    return (dataset, "beauty_items") if dataset == "beauty_timed" else (dataset,)


def _to_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _run_experiment(name: str, arguments: argparse.Namespace) -> dict[str, object]:
    dataset, settings = _RUNS[name]
    if dataset in PAPER_DATASETS:
        settings = settings | {"split": "leave_one_out"}
    if arguments.epochs:
        settings = settings | {"epochs": arguments.epochs}
    recommender = Recommender(**settings)
    log = read_dataset(dataset, getattr(arguments, dataset))
    items = arguments.beauty_items if dataset == "beauty_timed" else None
    recommender.fit(log, items=items, refit=False, out=arguments.out / name, resume=True, progress=True)
    metrics = recommender.metrics
    return {
        "run": name,
        "ranking": metrics["protocol"]["ranking"],
        "hr@10": metrics["test"]["hr@10"],
        "ndcg@10": metrics["test"]["ndcg@10"],
        "network only": metrics.get("network", metrics)["test"]["ndcg@10"],
        "epoch": f"{metrics['best_epoch']} of {metrics['epochs']}",
        "seconds": round(metrics["train_seconds"]),
        "beaten by": ", ".join(metrics["beaten_by"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__, epilog=" ".join(_RUNS))
    parser.add_argument("names", nargs="+", metavar="NAME")
    for option in (*PAPER_DATASETS, *VISIT_DATASETS, "beauty_items"):
        parser.add_argument(_to_flag(option), metavar="FILE")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--epochs", type=int, help="the maximum number of epochs")
    arguments = parser.parse_args()
    names = [run for name in arguments.names for run in ([name] if name in _RUNS else GROUPS.get(name, [name]))]
    for name in names:
        if name not in _RUNS:
            parser.error(f"NAME must be a run or a group that --help lists; got {name!r}")
        for option in _get_file_options(_RUNS[name][0]):
            if not getattr(arguments, option):
                parser.error(f"run {name!r} requires {_to_flag(option)}")
    show_table([_run_experiment(name, arguments) for name in names])


if __name__ == "__main__":
    main()
