"""Exports a trained model as one ONNX graph from padded histories to their top items, with an id file beside it."""

import copy
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..batching.batch import Batch
from ..cooccurrence.features import RecentEvents
from ..data.histories import Histories
from ..data.inputs import (
    NO_EVENT_TYPE,
    NO_TIME,
    derive_input_fields,
    get_event_type_order,
    get_source_fields,
    set_request_flags,
)
from ..errors import SeqrecError
from ..kernels import use_backend
from ..runtime.files import write_atomically, write_json
from ..storage.bundle import ModelBundle
from .scorer import Scorer, compute_fallback_scores, gather_recent_events
from .standard_ops import StandardOps

_OPSET = 18
_MAX_FILE_BYTES = 2**31 - 2**26  # protocol buffers hold up to 2 GB
_INPUT_DTYPES = {"items": torch.int64, "times": torch.float64, "kinds": torch.int64, "at": torch.float64}


class _RecommendGraph(nn.Module):
    """`recommend` without item filters, through the `Scorer`. docs/export.md describes the inputs."""

    def __init__(self, bundle: ModelBundle, k: int, with_vectors: bool) -> None:
        super().__init__()
        self.model = copy.deepcopy(bundle.model).cpu().eval().requires_grad_(False)
        self.settings = bundle.settings
        self.k = k
        self.min_seconds = bundle.min_request_seconds
        self.popularity = torch.from_numpy(bundle.fallback_popularity).float()
        cooccurrence = bundle.cooccurrence
        self.scorer = Scorer(self.model, cooccurrence and cooccurrence.to("cpu"))
        is_used = {
            "items": True,
            "times": "times" in get_source_fields(self.scorer.model_fields)
            or (cooccurrence and len(cooccurrence.tables.timestamps)),
            "kinds": get_event_type_order(self.settings),
            "at": self.settings.request_time,
        }
        self.input_names = [name for name in _INPUT_DTYPES if is_used[name]]
        self.output_names = ["top_items", "top_scores", *["user_vectors"] * with_vectors]

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        histories, length = self._pack_histories(inputs)
        events, starts, lengths, fields = cast(Any, histories)
        recent = RecentEvents(*gather_recent_events(torch, histories, length, "next_seconds"))
        # An empty history is encoded as one event, and its scores are replaced below.
        context_lengths = lengths.clamp(1, self.model.context)
        context_starts = starts + lengths - context_lengths
        longest = cast(int, torch.sym_min(length, self.model.context))
        fields = {name: fields[name] for name in self.scorer.model_fields}
        with StandardOps():
            tokens = lengths.shape[0] * longest
            batch = Batch.gather(events, context_starts, context_lengths, tokens, fields=fields, longest=longest)
            vectors = self.model.user_vectors(batch)
        scores = self.scorer.compute_scores(vectors, recent).to_dense()
        fallback = compute_fallback_scores(self.popularity, self.scorer.cooccurrence, recent.request_seconds)
        scores = torch.where(lengths.unsqueeze(1) > 0, scores, fallback.to_dense())
        if self.settings.remove_seen:
            scores = scores.scatter_add(1, recent.items.clamp(min=0), torch.where(recent.items >= 0, -torch.inf, 0.0))
        top_scores, top_items = scores.topk(self.k)
        outputs = {
            "top_items": torch.where(top_scores > -torch.inf, top_items, -1),
            "top_scores": top_scores,
            "user_vectors": torch.where(lengths.unsqueeze(1) > 0, self.scorer.to_index_vectors(vectors), 0.0),
        }
        return tuple(outputs[name] for name in self.output_names)

    def _pack_histories(self, inputs: dict[str, Tensor]) -> tuple[Histories, int]:
        """Move each row's known events to its end, and return the rows as `Histories` of tensors, and their width."""
        # One column of padding keeps every size positive when a request has no events.
        padded = {name: nn.functional.pad(x, (1, 0), value=-1) for name, x in inputs.items() if name != "at"}
        user_count, length = padded["items"].shape
        is_known = (padded["items"] >= 0) & (padded["items"] < self.scorer.table.shape[0])
        order = torch.where(is_known, torch.arange(length), -1 - torch.arange(length)).sort(1).indices
        fields = {name: values.gather(1, order).flatten() for name, values in padded.items()}
        events = fields.pop("items").clamp(0, self.scorer.table.shape[0] - 1)
        if "kinds" in fields:
            fields["kinds"] = fields["kinds"].clamp(min=NO_EVENT_TYPE)
        if "times" in fields:
            fields["seconds"] = self._to_seconds(fields["times"])
        fields = derive_input_fields(
            torch, events, fields, self.settings, {*self.scorer.input_fields, "seconds", "next_seconds", "kinds"}
        )
        # ONNX Runtime has no Where for booleans.
        fields = {name: values.long() for name, values in fields.items() if name != "times"}
        if missing := self.scorer.model_fields - fields.keys():
            raise NotImplementedError(f"it reads the field {min(missing)}, which is no input of the graph")
        ends = (torch.arange(user_count) + 1) * length
        set_request_flags(fields, ends - 1)
        seconds = self._to_seconds(inputs["at"]) if "at" in inputs else torch.full_like(ends, NO_TIME)
        if self.min_seconds is not None:
            seconds = torch.where(seconds == NO_TIME, fields["seconds"].max().clamp(min=self.min_seconds), seconds)
        fields["next_seconds"][ends - 1] = seconds
        lengths = is_known.sum(1)
        return cast(Any, Histories)(events, ends - lengths, lengths, fields), length

    def _to_seconds(self, times: Tensor) -> Tensor:
        unit = torch.tensor(self.settings.time_unit or 1, dtype=torch.float64)
        return torch.where(times == times, (times / unit).floor().long(), NO_TIME)


def export_onnx(bundle: ModelBundle, path: Path, k: int, with_vectors: bool) -> None:
    if path.suffix.lower() != ".onnx":
        raise SeqrecError(f"The exported file must end in .onnx, not {path.name!r}.")
    if not find_spec("onnxscript"):
        raise SeqrecError('Exporting needs onnxscript, which is not installed: pip install "seqrec[onnx]"')
    graph = _RecommendGraph(bundle, k, with_vectors)
    program = _trace_graph(graph)
    # The exporter records stack traces, which hold local paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    description = {
        "inputs": graph.input_names,
        "time_unit": bundle.settings.time_unit,
        "kinds": get_event_type_order(bundle.settings),
        "item_ids": bundle.item_map.ids.to_pylist(),
    }
    size = sum(x.const_value.nbytes for x in program.model.graph.initializers.values() if x.const_value is not None)
    with write_atomically(path) as temporary:
        # Weights that do not fit go to a second file, which is named after the first.
        program.save(temporary, external_data=size > _MAX_FILE_BYTES)
        write_json(path.with_suffix(".ids.json"), description)
        for weights in set(temporary.parent.iterdir()) - {temporary}:
            weights.replace(path.with_name(weights.name))


def _trace_graph(graph: _RecommendGraph) -> "torch.onnx.ONNXProgram":
    axes = {name: ("users",) if name == "at" else ("users", "events") for name in graph.input_names}
    inputs = {name: torch.zeros((3, 5)[: len(axes[name])], dtype=_INPUT_DTYPES[name]) for name in axes}
    try:
        with torch.no_grad(), use_backend("torch"), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph.eval(),
                kwargs={"inputs": inputs},
                dynamic_shapes={"inputs": {name: dict(enumerate(names)) for name, names in axes.items()}},
                input_names=graph.input_names,
                output_names=graph.output_names,
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise SeqrecError(f"Cannot export {graph.model.name}: {cause}") from error
    assert program is not None
    return program
