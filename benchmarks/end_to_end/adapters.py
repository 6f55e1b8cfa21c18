"""Builds settings, trainers and models from seqrec's internals, so that the cases need not import them."""

import numpy as np
import pyarrow as pa
import torch

from seqrec import Interactions, Recommender
from seqrec.batching.windows import Windows
from seqrec.config.profile import LogProfile
from seqrec.config.settings import Settings
from seqrec.data.histories import Histories
from seqrec.data.id_map import IdMap
from seqrec.data.splits import split_log
from seqrec.evaluation.evaluator import Evaluator
from seqrec.models import SASRec
from seqrec.pipeline.defaults import resolve_settings
from seqrec.pipeline.statistics import DatasetStatistics
from seqrec.runtime.hardware import resolve_device_settings
from seqrec.storage.bundle import ModelBundle
from seqrec.storage.event_index import TrainedEventIndex
from seqrec.training.trainer import Trainer

from ..case import Options

# The settings of every implementation. RecTools trains only on a history's newest events, so all of them do.
_COMMON_SETTINGS = {
    "dim": 64,
    "blocks": 2,
    "heads": 2,
    "dropout": 0.2,
    "positions": "learned",
    "loss": "ce",
    "skip_seen": False,
    "windows": "newest",
}
_SETTINGS_BY_MODEL = {"bert4rec": {"mask_ratio": 0.2}}
_MAX_EPOCHS = 50


def resolve_default_settings(model: str, log: Interactions, **overrides: object) -> Settings:
    """Return the model's defaults for `log`, without resolving the machine's "auto" settings."""
    profile = LogProfile(log.num_users, log.num_items, log.num_events, 0.0, timed=log.times is not None)
    return resolve_settings(model, "default", overrides, DatasetStatistics(profile))


def make_settings(options: Options, model: str, log: Interactions, **overrides: object) -> Settings:
    """Return the settings that all implementations share, with `overrides` applied."""
    overrides = _COMMON_SETTINGS | _SETTINGS_BY_MODEL.get(model, {}) | {"device": str(options.device)} | overrides
    # The baselines read no times, so the settings ignore the log's.
    profile = LogProfile(log.num_users, log.num_items, log.num_events, 0.0)
    return resolve_device_settings(resolve_settings(model, "default", overrides, DatasetStatistics(profile)))


def make_trainer(model: str, settings: Settings, log: Interactions) -> Trainer:
    return Trainer(model, settings, log.num_items, Histories.from_log(log))


def plan_epoch(windows: Windows, seed: int) -> torch.Tensor:
    """Return the batches of an epoch for a single process."""
    return torch.from_numpy(windows.make_epoch_batches(np.random.default_rng(seed))[:, 0])


def make_untrained_recommender(options: Options, log: Interactions) -> Recommender:
    """Return a SASRec of the size of RecTools', whose feed-forward layer is as wide as the model."""
    settings = make_settings(options, "sasrec", log, max_len=200, ff_ratio=1)
    model = SASRec.from_run_settings(log.num_items, settings).to(options.device).eval()
    popularity = Histories.from_log(log).count_items(log.num_items)
    event_index = TrainedEventIndex(*(np.zeros(0, dtype) for dtype in (np.uint64, np.uint32, np.uint8, np.uint64)))
    recommender = Recommender()
    recommender._trained_bundle = ModelBundle(
        model, settings, IdMap(log.item_ids), popularity, popularity, event_index, {}, []
    )
    return recommender


def get_popular_item_ids(recommender: Recommender, count: int) -> list:
    return recommender.item_ids.take(recommender._bundle.popularity.argsort()[-count:]).to_pylist()


def get_item_indices(recommender: Recommender, item_ids: list) -> np.ndarray:
    return recommender._bundle.item_map.to_indices(pa.array(item_ids))


def clear_id_cache(recommender: Recommender) -> None:
    recommender._predictor.id_cache._entries.clear()


def time_training_to_ndcg(log: Interactions, target_ndcg: float) -> float:
    """Return the training seconds until the default SASRec's network, at length 512, has that test NDCG@10."""
    split = split_log(log, Settings(split="leave_one_out"))
    profile = LogProfile(log.num_users, log.num_items, int(split.train.lengths.sum()), 0.0)
    settings = resolve_device_settings(
        resolve_settings("sasrec", "default", {"max_len": 512}, DatasetStatistics(profile))
    )
    evaluator = Evaluator(split.test, split.train.count_items(log.num_items), settings)
    trainer = Trainer("sasrec", settings, log.num_items, split.train)
    seconds = 0.0
    for epoch in range(1, _MAX_EPOCHS + 1):
        seconds += trainer.train_epoch(epoch)["train_seconds"]
        with trainer.average.use_as_parameters():
            model = trainer.model.eval()
            ndcg = evaluator.evaluate_model(model)["ndcg@10"]
        if ndcg >= target_ndcg:
            trainer.close()
            return seconds
    raise AssertionError(f"NDCG@10 is {ndcg:.4f} after {_MAX_EPOCHS} epochs, expected at least {target_ndcg}")
