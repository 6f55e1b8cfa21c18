"""Tunes settings for validation NDCG@10 with Optuna, which prunes the trials that score below the median.

python examples/tune_with_optuna.py events.csv
"""

import sys
from typing import Any

import optuna

import seqrec

log = seqrec.read_interactions(sys.argv[1])


def run_trial(trial: optuna.Trial) -> float:
    def report_epoch(entry: dict[str, Any]) -> None:
        trial.report(entry["validation"]["ndcg@10"], entry["epoch"])
        # Returning True would also stop training, but the run would then evaluate the model.
        if trial.should_prune():
            raise optuna.TrialPruned

    model = seqrec.Recommender(
        learning_rate=trial.suggest_float("learning_rate", 1e-4, 2e-2, log=True),
        dropout=trial.suggest_float("dropout", 0.0, 0.5),
        batch_size=32,
        epochs=4,
    )
    return model.fit(log, refit=False, on_epoch=report_epoch).metrics["validation"]["ndcg@10"]


pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
study.optimize(run_trial, n_trials=8)
print(study.best_params)
