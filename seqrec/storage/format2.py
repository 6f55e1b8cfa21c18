"""Migration from format 2, which identified an event by its user, its item and its ordinal among that pair's events."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.hashing import unmix_bits
from ..data.histories import compute_ordinals
from .event_index import EventState, normalize_times


def migrate_model(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Replace the stored hashes with the entries of a `TrainedEventIndex`, in place. The entries have no times."""
    provenance = description.pop("provenance")
    trained = tensors.pop("trained_on")
    validated = tensors.pop("chosen_on", None)
    hashes = trained if validated is None else torch.cat([trained, validated])
    # Each hash is mix_bits(pair + ordinal), so a pair's events become a run of consecutive integers.
    values = unmix_bits(hashes.numpy().view(np.uint64))
    order = np.argsort(values)
    values = values[order]
    pairs = values - compute_ordinals(values - np.arange(len(values), dtype=np.uint64)).astype(np.uint64)
    states = np.where(order < len(trained), EventState.TRAINED, EventState.VALIDATED).astype(np.uint8)
    arrays = {"pairs": pairs, "time_keys": np.zeros(len(pairs), np.uint32), "states": states, "prefixes": pairs[:0]}
    tensors |= {f"events/{name}": torch.from_numpy(array) for name, array in arrays.items()}
    newest_time = provenance.get("newest_time")
    if newest_time is not None:
        newest_time = normalize_times(np.array([newest_time]), description["settings"].get("time_unit", 0)).item()
    description["events"] = {
        "newest_time": newest_time,
        "untimed_until": newest_time,
        "by_visit": provenance.get("by_visit"),
        "lacks_validation": validated is None,
    }
