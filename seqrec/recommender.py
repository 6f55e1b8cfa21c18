"""The Python interface: fit, recommend and evaluate, in the user's ids."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import torch

from .config.file import read_config
from .config.schema import reject_unused_settings
from .config.settings import CUT_SETTINGS, DEVICE_SETTINGS, EVALUATION_SETTINGS, PRESETS, Settings
from .data.inputs import get_event_type_order
from .data.interactions import Interactions
from .data.reading import ItemSource, LogSource, read_as_trained, read_items
from .errors import SeqrecError
from .evaluation.new_log import evaluate_new_events
from .inference.export import export_onnx
from .inference.predictor import Predictor
from .inference.request_time import Timestamp
from .inference.requests import (
    find_similar_items,
    make_item_vector_table,
    make_user_vector_table,
    rank_candidates,
    recommend_items,
    validate_k,
    validate_remove_seen,
)
from .models import ModelChoice, SequenceModel, check_settings, find_model, get_active_settings
from .pipeline.fit import EpochCallback, fit_model
from .pipeline.partial_fit import UPDATE_SETTINGS, update_model
from .pipeline.progress import Reporter
from .pipeline.start import FitOptions
from .runtime.hardware import check_backend, choose_device, resolve_device_settings, use_backend_setting
from .runtime.processes import join_process_group
from .storage.bundle import ModelBundle, load_bundle
from .storage.run_directory import RunDirectory

ItemIds = str | int | Iterable[str | int]
ItemsByUser = Mapping[Any, ItemIds]
RequestTime = Timestamp | Mapping[Any, Timestamp]


class Recommender:
    """A sequence model with its catalogue. Every `log` argument takes any source that `read_interactions` reads.

    Args:
        model: A built-in name, a subclass of `SequenceModel`, or "package.module:Class". Default: SASRec.
        preset: "default", or "paper" for the authors' settings.
        config: A TOML file that may set the model, the preset and settings. The other arguments override it.
        **settings: Settings of the run. `fit` chooses the others from the log.

    Raises:
        SeqrecError: The model, the preset or a setting is unknown or invalid.
    """

    def __init__(
        self,
        model: ModelChoice | None = None,
        *,
        preset: str | None = None,
        config: str | Path | None = None,
        **settings: Any,
    ) -> None:
        file_settings = read_config(config)
        file_model = file_settings.pop("model", None)
        file_preset = file_settings.pop("preset", "default")
        self._model_class = find_model(file_model if model is None else model)
        self.model_name = self._model_class.name
        self.preset = str(file_preset if preset is None else preset).lower()
        if self.preset not in PRESETS:
            raise SeqrecError(f"preset must be one of {', '.join(PRESETS)}, not {self.preset!r}.")
        self._requested = check_settings(self._model_class, file_settings | settings)
        self._trained_bundle: ModelBundle | None = None
        self._cached_predictor: Predictor | None = None

    @property
    def _bundle(self) -> ModelBundle:
        if self._trained_bundle is None:
            raise SeqrecError(f"This {self.model_name} recommender is not trained yet: call fit or load first.")
        return self._trained_bundle

    @property
    def _predictor(self) -> Predictor:
        predictor = self._cached_predictor
        if predictor is None or predictor.bundle is not self._bundle:
            predictor = self._cached_predictor = Predictor(self._bundle)
        return predictor

    @property
    def model(self) -> SequenceModel:
        """The trained network."""
        self._cached_predictor = None  # the caller may change the weights that it has cached
        return self._bundle.model

    @property
    def item_ids(self) -> pa.Array:
        """The id of each row of the model's item table."""
        return self._bundle.item_map.ids

    @property
    def settings(self) -> Settings:
        """The resolved settings of the run."""
        return self._bundle.settings

    @property
    def metrics(self) -> dict[str, Any]:
        """The held-out metrics that `fit` measured before any refit, and the reports of later updates."""
        return self._bundle.metrics

    @property
    def history(self) -> list[dict[str, Any]]:
        """The loss and the validation metrics of each epoch."""
        return self._bundle.history

    @property
    def reading(self) -> Mapping[str, Any]:
        """The options of `read_interactions` that the model remembers."""
        return self._bundle.reading

    def fit(
        self,
        log: LogSource,
        *,
        items: ItemSource | None = None,
        refit: bool = True,
        out: str | Path | None = None,
        resume: bool = False,
        overwrite: bool = False,
        progress: bool = False,
        on_epoch: EpochCallback | None = None,
    ) -> Self:
        """Train from scratch until validation stops improving, and evaluate on the held-out events.

        Args:
            log: The events.
            items: A table of item features, as `read_items` takes it.
            refit: Finally train a new model on all events, for as many epochs as validation chose.
            out: A directory for the resume state, the model and its reports.
            resume: Continue the run in `out`.
            overwrite: Replace the run in `out`.
            progress: Print progress to standard error.
            on_epoch: Called with each entry of `history`. It stops the search for the best epoch by returning True.

        Returns:
            This recommender.

        Raises:
            SeqrecError: The input or the settings are invalid, `out` holds another run, or the loss diverges.
        """
        if resume and out is None:
            raise SeqrecError("resume=True needs the run's directory: pass out.")
        if on_epoch is not None and not callable(on_epoch):
            raise SeqrecError(f"on_epoch must be a function of one entry of the history, not {on_epoch!r}.")
        options = FitOptions(self._model_class, self.preset, self._requested, refit)
        directory = None if out is None else RunDirectory(Path(out))
        self._trained_bundle = fit_model(
            log, items, options, directory, resume=resume, overwrite=overwrite, progress=progress, on_epoch=on_epoch
        )
        return self

    def partial_fit(
        self,
        log: LogSource,
        items: ItemSource | None = None,
        *,
        remove_items: ItemIds | None = None,
        out: str | Path | None = None,
        overwrite: bool = False,
        progress: bool = False,
        **settings: Any,
    ) -> Self:
        """Fine-tune on the events of `log` that the model has not been trained on. New items are appended.

        Args:
            log: The new events, with or without the old ones.
            items: New or changed item features.
            remove_items: Items to drop from the catalogue. One returns when a later update has a new event for it.
            out: A directory for the updated model.
            overwrite: Replace the run in `out`.
            progress: Print progress to standard error.
            **settings: `epochs` (passes over the new events), `learning_rate`, `batch_size`, `seed`, device settings.
                `epochs=0` refreshes popularity, co-occurrences and the catalogue without training.

        Returns:
            This recommender. `metrics["updates"][-1]["before"]` has the old model's metrics on the new events.

        Raises:
            SeqrecError: There is nothing new to learn, or a setting cannot change. The model is then unchanged.
        """
        bundle = self._bundle
        is_refresh = settings.get("epochs") == 0 and settings["epochs"] is not False
        if is_refresh:
            del settings["epochs"]
            reject_unused_settings(settings, dict.fromkeys(UPDATE_SETTINGS, "epochs is 0"))
        settings = self._check_overrides(settings, (*UPDATE_SETTINGS, *DEVICE_SETTINGS), "an update")
        current = {name: self._requested.get(name, "auto") for name in ("backend", "precision")}
        current["device"] = str(bundle.model.items.device)
        resolved = resolve_device_settings(replace(bundle.settings, **current | settings))
        directory = RunDirectory(Path(out)) if out else None
        log = self.read(log)
        item_table = None if items is None else read_items(items)
        with join_process_group(choose_device(resolved.device)) as processes, ExitStack() as stack:
            if directory:
                processes.run_on_rank_zero(lambda: stack.enter_context(directory.open_run(False, overwrite)))
            reporter = Reporter(progress and processes.rank == 0)
            passes = 0 if is_refresh else settings.get("epochs")
            updated = update_model(bundle, log, item_table, remove_items, resolved, passes, processes, reporter)
            if directory:
                processes.run_on_rank_zero(lambda: directory.save_results(updated, keep_state=False))
        self._trained_bundle = updated
        return self

    def read(self, source: LogSource, **options: Any) -> Interactions:
        """Read a log as `recommend` does: with the training log's column names and filters, where they apply.

        Args:
            source: The events.
            **options: Options of `read_interactions`, which override the remembered ones.

        Returns:
            The log as the model reads it.

        Raises:
            SeqrecError: The source cannot be read, or its times are on another scale than the training log's.
        """
        log = read_as_trained(source, self.reading, **options)
        self._bundle.check_time_scale(log)
        return log.reorder_event_types(get_event_type_order(self.settings))

    def recommend(
        self,
        log: LogSource,
        k: int = 10,
        *,
        allow: ItemIds | ItemsByUser | None = None,
        exclude: ItemIds | ItemsByUser | None = None,
        remove_seen: bool | None = None,
        at: RequestTime | None = None,
    ) -> pa.Table:
        """Return each user's top `k` next items.

        Args:
            log: The users' histories.
            k: The length of each list.
            allow: The only items to offer, for all users or by user id. A user who is not listed is unrestricted.
            exclude: Items to leave out, in the same forms.
            remove_seen: Leave out a user's earlier items. Default: as in training.
            at: The time of the prediction, for all users or by user id. Default: the newest time that the model
                or `log` has.

        Returns:
            A table with the columns user_id, item_id, score, rank, source and unknown_items, which counts the user's
            events that were skipped because the model lacks their item. A user with no other event gets the most
            popular items, with the source "popular" instead of "model", and event counts as scores.

        Raises:
            SeqrecError: An argument is invalid, or `allow` has no item that the model knows.
        """
        with self._use_backend():
            return recommend_items(self._predictor, self.read(log), k, allow, exclude, remove_seen, at)

    def rank(self, log: LogSource, candidates: ItemsByUser | LogSource, *, at: RequestTime | None = None) -> pa.Table:
        """Sort given candidates for each user.

        Args:
            log: The users' histories.
            candidates: {user id: item ids}, or a table with a user and an item in each row.
            at: As in `recommend`.

        Returns:
            Every candidate, with the columns of `recommend`. Those that the model cannot score come last, with the
            score -inf and the source "seen" (under `skip_seen`) or "unknown".

        Raises:
            SeqrecError: The model knows none of the candidates.
        """
        with self._use_backend():
            return rank_candidates(self._predictor, self.read(log), candidates, at)

    def similar_items(self, items: ItemIds, k: int = 10, *, allow: ItemIds | None = None) -> pa.Table:
        """Find the nearest items by the cosine of their embeddings.

        Args:
            items: One item id or several. An id that the model lacks gets no rows.
            k: The length of each list.
            allow: The only items to offer.

        Returns:
            A table with the columns query_id, item_id, score and rank.

        Raises:
            SeqrecError: The model knows none of `items`.
        """
        with self._use_backend():
            return find_similar_items(self._predictor, items, k, allow)

    def encode_users(self, log: LogSource, *, at: RequestTime | None = None) -> pa.Table:
        """Return each user's vector, for a search among those of `get_item_vectors`.

        The dot product of two vectors is the network's score, without the co-occurrence features that `rank` adds.

        Args:
            log: The users' histories.
            at: As in `recommend`.

        Returns:
            A table with the columns user_id and vector, a fixed-size list of float32. A user without an item that the
            model knows gets no row.

        Raises:
            SeqrecError: `log` or `at` is invalid.
        """
        with self._use_backend():
            return make_user_vector_table(self._predictor, self.read(log), at)

    def get_item_vectors(self) -> pa.Table:
        """Return each item's vector, for an inner-product index.

        Returns:
            A table with the columns item_id and vector, in the order of `item_ids`. A vector has `dim` values, and one
            more if the network has an item bias.
        """
        return make_item_vector_table(self._predictor)

    def evaluate(self, log: LogSource, *, per_user: bool = False, **settings: Any) -> dict[str, Any]:
        """Evaluate on the events of `log` that the model was neither trained nor validated on.

        Args:
            log: Histories that include newer events.
            per_user: Add the key "per_user": a table with user_id and that user's test metrics, except coverage.
            **settings: `protocol`, `cutoffs`, `remove_seen` and `seed`. With `split`, `holdout` or `test_from`, only
                the test events of that split are scored.

        Returns:
            The metrics of the model and of the baselines, in the layout of `metrics`.

        Raises:
            SeqrecError: No event can be scored, or a setting cannot change.
        """
        settings = self._check_overrides(settings, EVALUATION_SETTINGS, "an evaluation")
        validate_remove_seen(settings.get("remove_seen"), self.settings)
        resplit = not settings.keys().isdisjoint(("split", *CUT_SETTINGS))
        # The dates of the training run may lie outside this log.
        cuts: dict[str, Any] = {"validation_from": "", "test_from": ""} if resplit else {}
        if settings.get("test_from"):
            cuts["split"] = "time"
        resolved = replace(self.settings, **cuts | settings)
        unused_seed = {"seed": "the protocol is full, which draws no items"} if resolved.protocol == "full" else {}
        reject_unused_settings(settings, resolved.idle() | unused_seed)
        with self._use_backend():
            known = self._bundle.find_known_events(self.read(log))
            return evaluate_new_events(self._bundle, known, resolved, resplit=resplit, per_user=per_user)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Save the model and its reports.

        Args:
            folder: The directory to write.
            overwrite: Replace the run in it.

        Raises:
            SeqrecError: The directory holds a run, or cannot be written.
        """
        RunDirectory(Path(folder)).save_model(self._bundle, overwrite)

    def export(self, path: str | Path, k: int = 10, *, user_vectors: bool = False) -> None:
        """Write an ONNX graph of `recommend`, and the item ids beside it as `<name>.ids.json`.

        Args:
            path: A file name that ends in `.onnx`.
            k: The length of each list.
            user_vectors: Add a third output, with the vectors of `encode_users`.

        Raises:
            SeqrecError: The ONNX packages are missing, or the model cannot be traced.
        """
        export_onnx(self._bundle, Path(path), validate_k(k, len(self.item_ids)), user_vectors)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        model: ModelChoice | None = None,
        device: str | torch.device = "auto",
        backend: str = "auto",
    ) -> Self:
        """Load a saved model. No code that the directory names is imported.

        Args:
            folder: A directory that `save` or `fit` wrote.
            model: The class of a custom model.
            device: The device to load on.
            backend: "auto", "triton" or "torch".

        Returns:
            The trained recommender.

        Raises:
            SeqrecError: The model is missing, damaged, of a newer format, or of another class.
        """
        device_settings = Settings.check({"device": device, "backend": backend})
        torch_device = choose_device(device_settings["device"])
        check_backend(device_settings["backend"], torch_device)
        bundle = load_bundle(Path(folder), torch_device, model)
        active = get_active_settings(type(bundle.model), bundle.settings)
        # A later `fit` keeps the model's settings, except those that depend on its log and item table.
        from_data = {"time_unit", "text_model", "kinds", *bundle.settings.time_dependent_settings} - {"request_time"}
        if bundle.settings.split == "time" and not any(
            active.get(name) != getattr(Settings, name) for name in CUT_SETTINGS
        ):
            from_data |= {"split", *CUT_SETTINGS}
        inherited = {name: value for name, value in active.items() if name not in from_data}
        recommender = cls(type(bundle.model), **inherited | device_settings | {"precision": "auto"})
        recommender._trained_bundle = bundle
        return recommender

    def _check_overrides(self, settings: dict[str, Any], allowed: tuple[str, ...], call: str) -> dict[str, Any]:
        settings = check_settings(self._model_class, settings)
        for name in settings.keys() - allowed:
            raise SeqrecError(f"{name} cannot change in {call}. These can: {', '.join(allowed)}.")
        return settings

    def _use_backend(self) -> AbstractContextManager[None]:
        return use_backend_setting(self._requested.get("backend", "auto"))
