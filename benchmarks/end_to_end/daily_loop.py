"""A trained model in production: filtered requests, `partial_fit` and the ONNX export, by catalogue size."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from seqrec import Interactions, Recommender

from ..case import SEQREC, Case, Options, Run
from .adapters import clear_id_cache, get_item_indices, get_popular_item_ids
from .logs import generate_log

RunFactory = Callable[[Recommender], Run]

_START_TIME = 1_700_000_000
_VISITOR_EVENT_COUNT = 50
_EXPORT_DIRECTORY = tempfile.TemporaryDirectory()


def _generate_daily_log(user_count: int, item_count: int, day: int) -> Interactions:
    log = generate_log("beauty", user_count, item_count, 50)
    # Without recurring pairs of items, the model would disable its co-occurrence features.
    log.items[1::2] = (log.items[:-1:2] + 1) % item_count
    times = _START_TIME + day * 86_400 + np.arange(log.num_events) * 86_400 // log.num_events
    item_ids = pa.array([f"item {item}" for item in range(item_count)])
    return replace(log, user_ids=pa.array(np.arange(user_count) + day * user_count), item_ids=item_ids, times=times)


@cache
def _train_model(options: Options, item_count: int) -> Recommender:
    """Return the default model, with time gaps and co-occurrence features, after one epoch."""
    overrides = {"loss": "sampled_softmax", "update": "rows"} if item_count > 50_000 else {}
    model = Recommender(epochs=1, remove_seen=True, device=str(options.device), **overrides)
    model.fit(_generate_daily_log(300 if options.tiny else 1000, item_count, 0), refit=False)
    assert model.metrics["count_weights"]
    return model


def _make_visitor(model: Recommender) -> dict[str, list]:
    item_ids = get_popular_item_ids(model, _VISITOR_EVENT_COUNT)
    times = [_START_TIME + index for index in range(len(item_ids))]
    return {"user_id": ["v"] * len(item_ids), "item_id": item_ids, "timestamp": times}


def _get_half_of_items(model: Recommender) -> list[str]:
    return model.item_ids.to_pylist()[::2]


def _make_request_run(model: Recommender, **filters: object) -> Run:
    return partial(model.recommend, _make_visitor(model), **filters)


def _make_uncached_request_run(model: Recommender) -> Run:
    send_request = _make_request_run(model, allow=_get_half_of_items(model))

    def run() -> None:
        clear_id_cache(model)
        send_request()

    return run


def _make_update_run(model: Recommender) -> Run:
    log = _generate_daily_log(1000, len(model.item_ids) + 100, 1)
    return lambda: copy.copy(model).partial_fit(log)


def _get_export_path(model: Recommender) -> Path:
    return Path(_EXPORT_DIRECTORY.name, f"{len(model.item_ids)}.onnx")


def _make_export_run(model: Recommender) -> Run:
    return partial(model.export, _get_export_path(model))


def _make_onnx_request_run(model: Recommender) -> Run:
    import onnxruntime

    path = _get_export_path(model)
    if not path.exists():
        model.export(path)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = torch.get_num_threads()
    visitor = _make_visitor(model)
    inputs = {
        "items": get_item_indices(model, visitor["item_id"])[None],
        "times": np.array([visitor["timestamp"]], np.float64),
    }
    return partial(onnxruntime.InferenceSession(path, session_options).run, None, inputs)


_REQUESTS: dict[str, RunFactory] = {
    "no filter": _make_request_run,
    "allow half, cached": lambda model: _make_request_run(model, allow=_get_half_of_items(model)),
    "allow half, uncached": _make_uncached_request_run,
    "exclude 100": lambda model: _make_request_run(model, exclude=_get_half_of_items(model)[:100]),
    "rank 500": lambda model: partial(model.rank, _make_visitor(model), {"v": _get_half_of_items(model)[:500]}),
    "similar_items": lambda model: partial(model.similar_items, model.item_ids[0].as_py()),
}


def generate_cases(options: Options) -> Iterator[Case]:
    def make_case(group: str, shape: str, make_run: RunFactory, item_count: int, rounds: int | None = None) -> Case:
        implementations = {SEQREC: lambda: make_run(_train_model(options, item_count))}
        return Case(group, f"{item_count:,} items, {shape}", 1, "calls", implementations, rounds=rounds)

    count_items = [3416, 300_000, 10**6] if options.full else [3416]
    for item_count in [300] if options.tiny else count_items:
        for shape, make_run in _REQUESTS.items():
            yield make_case("request", shape, make_run, item_count)
        yield make_case("partial_fit", "1,000 new users", _make_update_run, item_count, rounds=1)
        if find_spec("onnxscript") and find_spec("onnxruntime"):
            yield make_case("export", "to ONNX", _make_export_run, item_count, rounds=1)
            yield make_case("request", "in ONNX Runtime", _make_onnx_request_run, item_count)
