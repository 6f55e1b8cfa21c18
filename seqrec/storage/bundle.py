"""A trained model with everything that a request needs, and its two files.

    model.json                  format version, model, settings, reading options, metrics, item ids, the weights' name
    model-<hash>.safetensors    weights, item features, co-occurrence tables, the hashes of the events used, and
                                each test user's metrics

The weights are written first, under a new name, so replacing `model.json` switches both at once.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from safetensors.torch import load, save_file
from torch import Tensor

from ..config.settings import Settings
from ..cooccurrence.features import Cooccurrence
from ..cooccurrence.tables import CooccurrenceTables
from ..data.features import ItemFeatures
from ..data.histories import IndexArray
from ..data.id_map import IdMap
from ..data.inputs import estimate_median_time
from ..data.interactions import Interactions
from ..data.reading.cells import find_id_characters
from ..data.unix_time import detect_unix_resolution
from ..errors import SeqrecError
from ..models import ModelChoice, SequenceModel, get_class_path, parse_stored_settings, resolve_stored_model
from ..runtime.files import write_atomically
from ..runtime.randomness import PrivateGeneratorMode
from . import format1, format2
from .event_index import KnownEvents, TrainedEventIndex
from .formats import FORMAT_VERSION, check_format_version, report_damage, select_by_prefix, unshare_tensors

DESCRIPTION_FILE = "model.json"
_WEIGHTS_GLOB = "model-" + "[0-9a-f]" * 16 + ".safetensors"
_USERS_PREFIX = "users/"
# The stored names of the fields of `CooccurrenceTables`, in their order.
_TABLE_KEYS = ("offsets", "neighbours", "strengths", "totals", "moments", "popular", "popularity")

# The test users' metrics by name, and under "key" a hash of each user and their targets. Older models have none.
UserResults = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class ModelBundle:
    model: SequenceModel
    settings: Settings
    item_map: IdMap
    popularity: IndexArray  # event counts
    fallback_popularity: IndexArray  # without outlier users: the scores for a user without a history
    event_index: TrainedEventIndex
    metrics: dict[str, Any]
    history: list[dict[str, Any]]
    reading: Mapping[str, Any] = field(default_factory=dict)  # as `Interactions.reading`
    features: ItemFeatures | None = None
    cooccurrence: Cooccurrence | None = None
    user_results: UserResults = field(default_factory=dict)

    @property
    def min_request_seconds(self) -> int | None:
        """The lower bound of a request's default time: just after the newest event. None unless split by time."""
        time = self.event_index.newest_time
        if time is None or self.settings.split != "time":
            return None
        return int(time // (self.settings.time_unit or 1)) + 1

    def check_time_scale(self, log: Interactions) -> None:
        """Reject times that the model would misread, such as spreadsheet serial numbers in place of dates."""
        newest_time = self.event_index.newest_time
        if newest_time is None or log.times is None or not log.num_events:
            return
        example = estimate_median_time(log.times)
        resolution = detect_unix_resolution(example) or 0
        if detect_unix_resolution(newest_time) and not self.settings.time_unit:
            if not resolution:
                raise SeqrecError(
                    f"The model was trained on dates or Unix times, and this log's times, such as {example!r}, are "
                    'neither. Convert them, or ignore them with time_column="none" (--time-column none).'
                )
        elif resolution >= 10**6 and not detect_unix_resolution(newest_time):
            raise SeqrecError(
                f"The model was trained on times such as {newest_time!r}, and this log has dates. Convert them, or "
                'ignore them with time_column="none" (--time-column none).'
            )

    def find_known_events(self, log: Interactions) -> KnownEvents:
        known = self.event_index.match_events(log, self.settings.time_unit)
        return format1.migrate_match(self.event_index, known, self.settings, bool(self.metrics.get("refit")))


@contextmanager
def save_bundle(bundle: ModelBundle, directory: Path) -> Iterator[None]:
    """Write the model beside any older one, and switch to it when the block ends."""
    description, tensors = _serialize_bundle(bundle)
    checksum = _compute_checksum(description, tensors)
    weights_path = directory / f"model-{checksum[:16]}.safetensors"
    with write_atomically(weights_path) as temporary:
        save_file(tensors, temporary)
    with write_atomically(directory / DESCRIPTION_FILE) as temporary:
        header = {"weights": weights_path.name, "sha256": checksum}
        temporary.write_text(json.dumps(header | description) + "\n", "utf-8")
        yield
    for path in set(directory.glob(_WEIGHTS_GLOB)) - {weights_path}:
        path.unlink()


def _serialize_bundle(bundle: ModelBundle) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors = {f"model/{name}": tensor.cpu() for name, tensor in bundle.model.state_dict().items()}
    arrays = {"popularity": bundle.popularity, "popularity_without_bots": bundle.fallback_popularity}
    tensors |= serialize_user_results(bundle.user_results)
    index = bundle.event_index._asdict()
    for name in [name for name, value in index.items() if isinstance(value, np.ndarray)]:
        # Older safetensors lack the wide unsigned dtypes.
        array = index.pop(name)
        arrays[f"events/{name}"] = array.view(f"i{array.itemsize}")
    description = {
        "format_version": FORMAT_VERSION,
        "model": bundle.model.name,
        "settings": asdict(bundle.settings),
        "metrics": bundle.metrics,
        "history": bundle.history,
        "reading": dict(bundle.reading),
        "events": index,
        "item_id_type": str(bundle.item_map.ids.type),
        "item_ids": bundle.item_map.ids.to_pylist(),
    }
    if bundle.features is not None:
        description["feature_columns"] = bundle.features.columns
        arrays |= {f"features/{name}": array for name, array in bundle.features.arrays.items()}
    if bundle.cooccurrence is not None:
        description["count_weights"] = bundle.cooccurrence.weights
        tensors |= {f"counts/{key}": x.cpu() for key, x in zip(_TABLE_KEYS, bundle.cooccurrence.tables, strict=True)}
        if bundle.cooccurrence.trained_totals is not None:
            tensors["counts/trained_totals"] = bundle.cooccurrence.trained_totals.cpu()
    if class_path := get_class_path(type(bundle.model)):
        description["model_class"] = class_path
    return description, unshare_tensors(tensors | {name: torch.from_numpy(array) for name, array in arrays.items()})


def load_test_results(directory: Path) -> tuple[dict[str, Any], UserResults]:
    """Return a saved model's metrics and per-user results. A custom model's class is not needed."""
    description, tensors = _read_verified_files(directory)
    return description["metrics"], deserialize_user_results(tensors)


def serialize_user_results(results: UserResults) -> dict[str, Tensor]:
    return {_USERS_PREFIX + name: torch.from_numpy(array) for name, array in results.items()}


def deserialize_user_results(tensors: dict[str, Tensor]) -> UserResults:
    """Return copies, since `tensors` may map a file that a later checkpoint replaces."""
    return {name: tensor.numpy().copy() for name, tensor in select_by_prefix(tensors, _USERS_PREFIX).items()}


def load_bundle(directory: Path, device: torch.device, choice: ModelChoice | None = None) -> ModelBundle:
    description, tensors = _read_verified_files(directory)
    if description["format_version"] < 3:
        format1.migrate_model(description, tensors)
        format2.migrate_model(description, tensors)
    model_class = resolve_stored_model(description["model"], description.get("model_class"), choice)
    settings = parse_stored_settings(model_class, description["settings"])
    item_ids = pa.array(description["item_ids"], pa.type_for_alias(description["item_id_type"]))
    event_arrays = {name: x.numpy().view(f"u{x.itemsize}") for name, x in select_by_prefix(tensors, "events/").items()}
    features = cooccurrence = None
    if arrays := {name: tensor.numpy() for name, tensor in select_by_prefix(tensors, "features/").items()}:
        features = ItemFeatures.from_arrays(arrays, description["feature_columns"])
    if "count_weights" in description:
        tables = CooccurrenceTables(*(tensors[f"counts/{key}"] for key in _TABLE_KEYS))
        trained_totals = tensors.get("counts/trained_totals")
        cooccurrence = Cooccurrence(tables, settings.kinds, description["count_weights"], trained_totals).to(device)
    with torch.device("cpu"), PrivateGeneratorMode():
        model = model_class.from_run_settings(len(item_ids), settings, features)
    try:
        model.load_state_dict(select_by_prefix(tensors, "model/"))
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        message = f"{model_class.__name__} does not have the layers that are saved in {directory}. {cause}"
        raise SeqrecError(message) from error
    return ModelBundle(
        model.to(device).eval(),
        settings,
        IdMap(item_ids),
        tensors["popularity"].numpy(),
        tensors["popularity_without_bots"].numpy(),
        TrainedEventIndex(**event_arrays | description["events"]),
        description["metrics"],
        description["history"],
        description["reading"] | {"id_characters": find_id_characters(item_ids)},
        features,
        cooccurrence,
        deserialize_user_results(tensors),
    )


def _read_verified_files(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with report_damage(f"The model in {directory}"):
        if not (directory / DESCRIPTION_FILE).is_file():
            raise SeqrecError(f"There is no saved model in {directory}: it has no {DESCRIPTION_FILE}.")
        description, tensors = _read_files(directory / DESCRIPTION_FILE)
        if description.pop("sha256") != _compute_checksum(description, tensors):
            raise ValueError("its contents do not match their checksum")
    return description, tensors


def _read_files(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    while True:
        text = path.read_text(encoding="utf-8")
        description = json.loads(text)
        check_format_version(description["format_version"], path)
        try:
            # Read, not mapped: overwriting a mapped file would kill this process with SIGBUS.
            return description, load(path.with_name(Path(description.pop("weights")).name).read_bytes())
        except FileNotFoundError:
            # A concurrent save may just have replaced these weights.
            if path.read_text(encoding="utf-8") == text:
                raise


def _compute_checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.hexdigest()
