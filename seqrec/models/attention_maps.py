"""Records the attention weights of one history, in any model that calls `flash_packed_attn`."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..batching.batch import Batch, copy_fields
from ..config.settings import ModelSettings, normalize_event_type
from ..data.histories import Histories
from ..data.inputs import NO_EVENT_TYPE, NO_TIME, add_input_fields, get_event_type_order, set_request_flags, to_seconds
from ..kernels.attention.args import AttentionArgs
from ..kernels.attention.dense_weights import compute_dense_weights


def add_request_fields(
    batch: Batch, history: Sequence[int], settings: ModelSettings, names: Collection[str], **inputs: Any
) -> Batch:
    """Give `batch`, the newest events of `history`, the fields `names`. `inputs` may have times, kinds and at."""
    if len(history) == 0:
        raise ValueError("histories must not hold an empty history")
    fields: dict[str, Any] = {name: np.asarray(inputs[name]) for name in ("times", "kinds") if name in inputs}
    for name, values in fields.items():
        if values.shape != (len(history),):
            raise ValueError(f"{name} must have a value for each of {len(history)} events; got {values.size}")
    if "times" in fields:
        fields["seconds"] = _convert_times("times", fields["times"], settings)
    if "kinds" in fields:
        indices = {name: index for index, name in enumerate(get_event_type_order(settings))}
        fields["kinds"] = np.array([indices.get(normalize_event_type(x), NO_EVENT_TYPE) for x in fields["kinds"]])
    if "at" in inputs and not settings.request_time:
        raise ValueError(f"at would do nothing: the model has no request_time; got {inputs['at']!r}")
    events = Histories(np.asarray(history), np.array([0]), np.array([len(history)]), fields)
    fields = dict(add_input_fields(events, settings, names).fields)
    set_request_flags(fields, -1)
    if "next_seconds" in fields:
        at = _convert_times("at", np.array([inputs["at"]]), settings)[0] if "at" in inputs else NO_TIME
        fields["next_seconds"][-1] = at
    newest = {name: values[-len(batch.items) :] for name, values in fields.items()}
    return batch._replace(fields=copy_fields(batch.items.device, events._replace(fields=newest)))


def _convert_times(name: str, times: np.ndarray, settings: ModelSettings) -> np.ndarray:
    is_numeric = times.dtype.kind in "iuf" and np.isfinite(times).all()
    seconds = to_seconds(times, settings.time_unit) if is_numeric else None
    if seconds is None:
        expected = "finite numbers in the log's unit" if settings.time_unit else "Unix times"
        raise ValueError(f"{name} must be {expected}; got {times.tolist()!r:.80}")
    return seconds


class _AttentionRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.weights: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func.name() == "seqrec::attention":
            self.weights.append(compute_dense_weights(AttentionArgs(*args))[0][0])
        return func(*args, **kwargs or {})


def record_attention_weights(model: Any, batch: Batch) -> Tensor:
    """Return [attention calls, heads, tokens, tokens] for the one history of `batch`."""
    modes = {module: module.training for module in model.modules()}
    try:
        with _AttentionRecorder() as recorder:
            model.eval().user_vectors(batch)
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    if not recorder.weights:
        raise ValueError(f"attention_weights needs a call of flash_packed_attn, and this {model.name} makes none")
    return torch.stack(recorder.weights)
