"""`fit` from start to end: select the epoch on validation data, evaluate, and optionally refit on all events."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..cooccurrence.features import Cooccurrence
from ..data.histories import Histories
from ..data.id_map import IdMap
from ..data.reading import read_interactions, read_items
from ..evaluation.evaluator import Evaluator
from ..evaluation.metrics import Metrics
from ..kernels import top_k_items
from ..models import SequenceModel, get_active_settings
from ..runtime.hardware import choose_device, resolve_device_settings
from ..runtime.phases import record_phases, time_phase
from ..runtime.processes import ProcessGroup, join_process_group
from ..runtime.randomness import fork_random_state
from ..storage.bundle import ModelBundle, UserResults, deserialize_user_results, serialize_user_results
from ..storage.checkpointer import Checkpointer
from ..storage.event_index import TrainedEventIndex
from ..storage.formats import select_by_prefix
from ..storage.run_directory import RunDirectory
from ..storage.run_record import RunRecord
from ..training.trainer import Trainer
from .blending import choose_blend, choose_trending_list
from .final_evaluation import build_cooccurrence, evaluate_held_out
from .progress import Reporter
from .start import FitOptions, RunData, resume_run, start_run
from .statistics import remove_outlier_users
from .trainer_setup import open_trainer, use_device_settings

EpochCallback = Callable[[dict[str, Any]], object]
# Validation uses a fixed sample of its visits.
_MAX_SAMPLE_VISITS = 50_000
_MIN_SAMPLE_VISITS = 1_000
_MAX_SAMPLE_SCORES = 10**10
# An epoch with hits for fewer users than this, and for under a tenth of them, may owe its metric to chance.
_MIN_HITS = 5
# Epochs are validated on the same users, so their differences vary less than the metric does between samples.
_MIN_GAIN_IN_STANDARD_ERRORS = 1 / 3


def fit_model(
    log: Any,
    items: Any,
    options: FitOptions,
    directory: RunDirectory | None,
    *,
    resume: bool,
    overwrite: bool,
    progress: bool,
    on_epoch: EpochCallback | None,
) -> ModelBundle:
    with record_phases(), ExitStack() as stack:
        with time_phase("read"):
            log = read_interactions(log)
            items = None if items is None else read_items(items)
        with time_phase("prepare"):
            processes = stack.enter_context(join_process_group(choose_device(options.settings.get("device", "auto"))))
            stored = None
            if directory:
                stored = processes.run_on_rank_zero(lambda: stack.enter_context(directory.open_run(resume, overwrite)))
            if stored is None:
                record, data = start_run(log, items, options, processes.world_size, is_resumable=bool(directory))
            else:
                record, data = resume_run(log, items, options, stored)
            run = TrainingRun(record, data, directory, processes, Reporter(progress and processes.rank == 0), on_epoch)
        bundle = run.complete()
        if directory:
            processes.run_on_rank_zero(partial(directory.save_results, bundle))
        return bundle


class TrainingRun:
    def __init__(
        self,
        record: RunRecord,
        data: RunData,
        directory: RunDirectory | None,
        processes: ProcessGroup,
        reporter: Reporter,
        on_epoch: EpochCallback | None,
    ) -> None:
        self.record = record
        self.data = data
        self.processes = processes
        self.reporter = reporter
        self.on_epoch = on_epoch
        self.checkpointer = Checkpointer(directory) if directory else None
        self.settings = resolve_device_settings(record.settings)
        self.item_count = data.log.num_items
        sample_size = max(_MIN_SAMPLE_VISITS, min(_MAX_SAMPLE_SCORES // self.item_count, data.log.num_users))
        self.validation_sample = data.split.validation.sample(min(_MAX_SAMPLE_VISITS, sample_size))
        popularity = data.split.train.count_items(self.item_count)
        self.make_validator = partial(Evaluator, self.validation_sample, popularity, self.settings, processes)
        self.validator = self.make_validator(cache_inputs=True)
        self.user_results: UserResults = {}
        self.remove_seen_options = (True, False) if record.validates_remove_seen else (self.settings.remove_seen,)

    def complete(self) -> ModelBundle:
        record = self.record
        log, split, features, _ = self.data
        trained = Histories.from_log(log) if record.refit else split.train
        with record_phases() as phase_seconds, use_device_settings(self.settings) as stack:
            if self.checkpointer:
                # Ctrl-C may reach only one process, so this must not wait for the others.
                stack.callback(self.checkpointer.flush)
            self.reporter.show_start(self.data, self.settings, record)
            if not record.refit_history:
                model = self._select_epoch(stack)
                with time_phase("evaluate"):
                    cooccurrence = self._evaluate(model)
            if record.refit:
                model = self._refit(trained, stack)
                with time_phase("refit"):
                    weights = record.metrics.get("count_weights")
                    cooccurrence = weights and build_cooccurrence(log, trained, self.settings, weights)
        model.zero_grad()
        return ModelBundle(
            model.eval(),
            self.settings,
            IdMap(log.item_ids),
            trained.count_items(log.num_items),
            remove_outlier_users(trained).count_items(log.num_items),
            TrainedEventIndex.from_run(log, split, record.refit, self.settings.time_unit),
            record.metrics | {"refit": record.refit, "phase_seconds": dict(phase_seconds)},
            record.history,
            log.reading,
            features,
            cooccurrence,
            self.user_results,
        )

    @contextmanager
    def _open_trainer(
        self, histories: Histories, stack: ExitStack, is_resumed: bool
    ) -> Iterator[tuple[Trainer, dict[str, Tensor]]]:
        """Yield a trainer, and the stored weights of the best epoch."""
        arguments = (self.record.model_class, self.settings, self.item_count, histories)
        make_trainer = partial(Trainer, *arguments, self.processes, self.data.features)
        with open_trainer(make_trainer, self.settings.device, stack, self._call_evaluation_kernels) as trainer:
            self.settings = trainer.settings
            yield trainer, self._restore_state(trainer) if is_resumed else {}
        self._run_checkpointer(Checkpointer.flush)

    def _call_evaluation_kernels(self, model: SequenceModel) -> None:
        """For a dry run. It uses the real sample, since the tile classes depend on the histories' lengths."""
        if self.validator.user_count:
            self._validate(model.eval())
            table = model.table.detach()
            # The closing evaluation makes lists with and without the popularity bias.
            for bias in (None, table.new_zeros(len(table))):
                top_k_items(table[:1], table, 1, bias=bias, exclude=table.new_zeros(1, 1, dtype=torch.int64))

    def _restore_state(self, trainer: Trainer) -> dict[str, Tensor]:
        assert self.checkpointer is not None
        tensors = self.processes.run_on_rank_zero(self.checkpointer.run_directory.read_tensors)
        trainer.step.load_state_dict(tensors)
        trainer.average.step_count = self.record.averaged_steps
        self.user_results = deserialize_user_results(tensors)
        return {name: tensor.clone() for name, tensor in select_by_prefix(tensors, "best/").items()}

    def _save_state(self, trainer: Trainer, best_weights: dict[str, Tensor]) -> None:
        self.record.averaged_steps = trainer.average.step_count
        tensors = trainer.step.state_dict() | {f"best/{name}": tensor for name, tensor in best_weights.items()}
        tensors |= serialize_user_results(self.user_results)
        self._run_checkpointer(lambda checkpointer: checkpointer.save(self.record, tensors))

    def _run_checkpointer(self, action: Callable[[Checkpointer], None]) -> None:
        if self.checkpointer:
            with time_phase("checkpoint"):
                self.processes.run_on_rank_zero(partial(action, self.checkpointer))

    def _train_epoch(self, trainer: Trainer, epoch: int, label: str, phase: str) -> dict[str, Any]:
        with time_phase(phase), fork_random_state(trainer.device), self.reporter.track_steps(label) as on_step:
            return trainer.train_epoch(epoch, on_step)

    def _select_epoch(self, stack: ExitStack) -> SequenceModel:
        """Train until validation stops improving, and return the model of the best epoch."""
        history = self.record.history
        with self._open_trainer(self.data.split.train, stack, bool(history)) as (trainer, best_weights):
            while len(history) < self.settings.epochs and not self._should_stop_early():
                epoch = len(history) + 1
                entry = self._train_epoch(trainer, epoch, f"epoch {epoch}", "train")
                history.append(entry)
                if epoch % self.settings.validate_every == 0 or epoch == self.settings.epochs:
                    with time_phase("validate"), trainer.average.use_as_parameters():
                        entry |= self._validate(trainer.model.eval()) if self.validator.user_count else {}
                        if self._find_best_epoch() == epoch:
                            best_weights.clear()
                            best_weights |= {name: x.clone() for name, x in trainer.model.state_dict().items()}
                self._save_state(trainer, best_weights)
                self.reporter.show_epoch(f"epoch {epoch}", entry)
                if self.on_epoch and self.processes.run_on_rank_zero(partial(_call_on_epoch, self.on_epoch, entry)):
                    break
            if self._find_best_epoch() == len(history):
                return trainer.finish()
            trainer.model.load_state_dict(best_weights)
            return trainer.model.eval()

    def _validate(self, model: SequenceModel) -> dict[str, Any]:
        variants = [(None, option) for option in self.remove_seen_options]
        results = [result.compute_means() for result in self.validator.evaluate_variants(model, variants)]
        index = int(np.argmax([metrics["ndcg@10"] for metrics in results]))
        choice = {"remove_seen": self.remove_seen_options[index]} if len(results) > 1 else {}
        return {"protocol": self.settings.protocol, **choice, "validation": results[index]}

    def _get_eligible_metrics(self, history: list[dict[str, Any]]) -> dict[int, Metrics]:
        """Return the validation metrics of the epochs that may be selected."""
        user_count = self.validator.user_count
        min_hits = max(1, min(_MIN_HITS, user_count // 10)) if self.record.requires_min_hits else 1
        return {
            entry["epoch"]: entry["validation"]
            for entry in history
            if "validation" in entry and round(user_count * entry["validation"]["hr@10"]) >= min_hits
        }

    def _find_best_epoch(self) -> int:
        eligible = self._get_eligible_metrics(self.record.history) if self.settings.patience else {}
        return max(eligible, key=lambda epoch: eligible[epoch]["ndcg@10"], default=len(self.record.history))

    def _should_stop_early(self) -> bool:
        """Whether the last `patience` validations gained nothing, or less than noise, over all earlier ones."""
        history = self.record.history
        window = self.settings.patience * self.settings.validate_every
        if window == 0 or not (earlier := self._get_eligible_metrics(history[:-window])):
            return False
        previous = max(earlier.values(), key=itemgetter("ndcg@10"))
        standard_error = previous["ndcg@10"] / math.sqrt(previous["hr@10"] * self.validator.user_count)
        best = history[self._find_best_epoch() - 1]["validation"]
        return best["ndcg@10"] <= previous["ndcg@10"] + _MIN_GAIN_IN_STANDARD_ERRORS * standard_error

    def _evaluate(self, model: SequenceModel) -> Cooccurrence | None:
        """Fix `remove_seen`, fill the record's metrics, and return the features that scored the test set."""
        record = self.record
        split = self.data.split
        best_epoch = self._find_best_epoch()
        validated = [entry for entry in record.history[:best_epoch] if "remove_seen" in entry]
        remove_seen = validated[-1]["remove_seen"] if validated else self.settings.remove_seen
        cooccurrence = None
        if self.settings.counts and self.validator.user_count:
            # The repeat features can change which option is better.
            unweighted = build_cooccurrence(self.data.log, split.train, self.settings, {})
            unweighted = unweighted.extend_popularity(split.before_test.skip_events(split.train.lengths), self.settings)
            cooccurrence, remove_seen = choose_blend(
                model, unweighted, split.validation, self.make_validator(), self.remove_seen_options
            )
            cooccurrence = cooccurrence and choose_trending_list(cooccurrence, split.before_test, self.settings)
        self.settings = replace(self.settings, remove_seen=remove_seen)
        record.settings = replace(record.settings, remove_seen=remove_seen)
        metrics, self.user_results, cooccurrence = evaluate_held_out(
            model, cooccurrence, self.data, self.validation_sample, self.settings, self.processes
        )
        record.metrics = metrics | {
            "best_epoch": best_epoch,
            "epochs": len(record.history),
            "train_seconds": sum(entry["train_seconds"] for entry in record.history),
            "settings": get_active_settings(record.model_class, self.settings),
        }
        if self.data.features is None:
            del record.metrics["settings"]["text_model"]
        return cooccurrence

    def _refit(self, histories: Histories, stack: ExitStack) -> SequenceModel:
        """Train a new model on `histories`, for as many epochs as validation chose."""
        history = self.record.refit_history
        epochs = self.record.metrics["best_epoch"]
        with self._open_trainer(histories, stack, bool(history)) as (trainer, _):
            for epoch in range(len(history) + 1, epochs + 1):
                label = f"refit {epoch}/{epochs}"
                history.append(self._train_epoch(trainer, epoch, label, "refit"))
                self._save_state(trainer, {})
                self.reporter.show_epoch(label, history[-1])
            return trainer.finish()


def _call_on_epoch(on_epoch: EpochCallback, entry: dict[str, Any]) -> bool:
    """Only a boolean stops the run, since a callback may end in a call that returns some object."""
    result = on_epoch(deepcopy(entry))
    return isinstance(result, bool | np.bool_) and bool(result)
