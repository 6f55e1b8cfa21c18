"""Encode an item table as the tags and vectors that a model takes."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...errors import SeqrecError
from ..features import FeatureColumn, ItemFeatures, get_tag_indices
from ..histories import IndexArray, compute_ordinals
from .item_columns import flatten_lists, infer_type, parse_measurements, parse_tags, to_text
from .item_text import embed_texts, get_text_unavailable_reason
from .items import Items
from .tables import InvalidValueError, is_list, wrap_read_errors

_MAX_TAGS_PER_COLUMN = 32
_BIN_COUNT = 16
_MIN_VECTOR_COLUMNS = 4
_MAX_VECTOR_WIDTH = 8192
_MAX_COMPONENTS = 128
_MAX_PCA_ROWS = 50_000
_MAX_EIGH_WIDTH = 2048  # its cost is cubic in the width


class FeatureResult(NamedTuple):
    features: ItemFeatures | None  # None if no column gives a feature
    notes: list[str]  # how the columns were read
    warnings: list[str]  # the notes that a run's metrics repeat


def fit_features(items: Items, text_model: str) -> FeatureResult:
    """Infer each column's type, vocabulary, bins or projection, and return the features of `items.ids`."""
    parser = _ColumnParser(items, text_model, {})
    columns = []
    warnings = []
    skipped = []
    projections = {}
    for column in _infer_columns(items):
        if column.kind == "text" and (reason := get_text_unavailable_reason(text_model)):
            warnings.append(f"The items' text is skipped ({column.name}): {reason}.")
        elif column.kind in ("vector", "text"):
            projections[column.name] = _fit_projection(parser.parse(column))
            columns.append(column)
        elif column.kind and (values := _fit_values(column.kind, parser.parse(column), len(items.ids))):
            columns.append(column._replace(values=values))
        else:
            skipped.append(column.name)
    notes = parser.notes + warnings
    notes += [f"Skipped item columns, with no value that groups items: {', '.join(skipped)}."] if skipped else []
    if not columns:
        return FeatureResult(None, [*notes, "The item table gives no features, so it is not used."], warnings)
    notes.append("Item features: " + ", ".join(f"{column.name} ({column.kind})" for column in columns) + ".")
    return FeatureResult(_encode_features(parser, columns, projections), notes, warnings)


def transform_features(known: ItemFeatures, items: Items, is_new: NDArray[np.bool_], text_model: str) -> FeatureResult:
    """Encode `items` like `known`. An unknown tag is appended if several items have it, or one that `is_new`."""
    if any(column.kind == "text" for column in known.columns) and (reason := get_text_unavailable_reason(text_model)):
        raise SeqrecError(f"The model reads the items' text, and {reason}.")
    parser = _ColumnParser(items, text_model, dict(known.units))
    columns = list(known.columns)
    vocabularies = get_tag_indices(columns)
    for column in {column.name: column for column in known.columns}.values():
        parsed = parser.parse(column)
        if column.kind in ("category", "list"):
            rows, tags = parsed
            candidates = {*_fit_values(column.kind, parsed, len(rows) + 1), *tags.filter(is_new[rows]).to_pylist()}
            if values := sorted(candidates - vocabularies[column.name].keys()):
                columns.append(column._replace(values=values))
                parser.notes.append(f"The item column {column.name!r} has {len(values):,} new values.")
    return FeatureResult(_encode_features(parser, columns, dict(known.projections)), parser.notes, [])


def _infer_columns(items: Items) -> list[FeatureColumn]:
    """All text columns form one feature, and so do numbered columns such as e0, e1. `values` lists their parts."""
    types = {name: items.types.get(name) or infer_type(name, values) for name, values in items.columns.items()}
    numbered = defaultdict[str, list[str]](list)
    for name, feature_type in types.items():
        if feature_type == "number" and name not in items.types and name[-1].isdigit():
            numbered[name.rstrip("0123456789") + "*"].append(name)
    joined = [FeatureColumn(name, "vector", x) for name, x in numbered.items() if len(x) >= _MIN_VECTOR_COLUMNS]
    if texts := [name for name in types if types[name] == "text"]:
        joined.append(FeatureColumn(" and ".join(texts), "text", texts))
    parts = {name for column in joined for name in column.values}
    return [FeatureColumn(x, types[x], [x] * (types[x] == "vector")) for x in types if x not in parts] + joined


class _ColumnParser:
    """Collects the `parsed` columns by name: (item indices, tags), `[items]` numbers or `[items, width]` vectors."""

    def __init__(self, items: Items, text_model: str, units: dict[str, str]) -> None:
        self.items = items
        self.text_model = text_model
        self.units = units
        self.notes = list(items.notes)
        self.parsed = dict[str, Any]()

    def parse(self, column: FeatureColumn) -> Any:
        with wrap_read_errors(f"the item column {column.name!r} as {column.kind}"):
            self.parsed[column.name] = self._parse_column(column)
        return self.parsed[column.name]

    def _parse_column(self, column: FeatureColumn) -> Any:
        rows = np.arange(len(self.items.ids))
        if column.kind == "text":
            parts = [self.items.get_column(name) for name in column.values]
            parts = [pc.binary_join(x.cast(pa.list_(pa.string())), ", ") if is_list(x.type) else x for x in parts]
            texts = pc.binary_join_element_wise(*(to_text(part).fill_null("") for part in parts), "\n")
            return embed_texts(pc.utf8_trim_whitespace(texts), self.text_model)
        if column.kind == "vector" and len(column.values) > 1:
            numbers = (self._parse_numbers(name, rows, self.items.get_column(name)) for name in column.values)
            return np.stack([values.astype(np.float32) for values in numbers], 1)
        if column.kind == "vector":
            return self._parse_vectors(column.name)
        values = self.items.get_column(column.name)
        is_number = column.kind == "number"
        return self._parse_numbers(column.name, rows, values) if is_number else parse_tags(values, column.kind)

    def _parse_numbers(self, name: str, rows: IndexArray, values: pa.ChunkedArray) -> NDArray[np.float64]:
        problems = list[str]()
        try:
            numbers, self.units[name] = parse_measurements(values, self.units.get(name, ""), problems)
        except InvalidValueError as error:
            item = self.items.ids[rows[error.row]].as_py()
            hint = f"Or skip the column, or make it a category, with columns= (--items-column '{name}=skip')."
            raise SeqrecError(f"In the column {name!r} of the item {item!r}, {error.problem} {hint}") from None
        self.notes += [f"In the item column {name!r}, {problem}" for problem in problems]
        return numbers

    def _parse_vectors(self, name: str) -> NDArray[np.float32]:
        rows, entries = flatten_lists(self.items.get_column(name), ",;| ")
        widths = np.bincount(rows, minlength=len(self.items.ids))
        if (width := widths.max()) > _MAX_VECTOR_WIDTH:
            raise SeqrecError(f"The vectors in {name!r} have {width:,} numbers. The maximum is {_MAX_VECTOR_WIDTH:,}.")
        for row in np.flatnonzero((widths != width) & (widths > 0)):
            item = self.items.ids[row].as_py()
            raise SeqrecError(f"In {name!r}, the item {item!r} has {widths[row]} numbers, and others {width}.")
        vectors = np.full((len(widths), width), np.nan, np.float32)
        vectors[widths > 0] = self._parse_numbers(name, rows, entries).reshape(np.count_nonzero(widths), width)
        return vectors


def _fit_values(feature_type: str, parsed: Any, item_count: int) -> list[Any]:
    """Return a number's bin edges, which are quantiles, or the tags that several but not all items have."""
    if feature_type == "number":
        numbers = np.sort(parsed[~np.isnan(parsed)])
        edges = np.unique(numbers[np.arange(1, _BIN_COUNT) * len(numbers) // _BIN_COUNT]) if len(numbers) else numbers
        return edges[edges < numbers.max(initial=-np.inf)].tolist()
    tags, counts = pc.value_counts(parsed[1]).flatten()
    is_useful = (np.asarray(counts) > 1) & ((np.asarray(counts) < item_count) | (len(tags) > 1))
    return sorted(tags.filter(is_useful).to_pylist())


def _fit_projection(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the affine map onto the principal components, scaled to a mean squared norm of 1."""
    sample = vectors[np.flatnonzero(np.isfinite(vectors).all(1))[:: 1 + len(vectors) // _MAX_PCA_ROWS]]
    mean = sample.sum(0, dtype=np.float64) / max(len(sample), 1)
    if 0 < len(sample) < len(mean) and len(mean) > _MAX_EIGH_WIDTH:
        _, singular_values, components = np.linalg.svd(sample - mean, full_matrices=False)
        variances = singular_values[::-1] ** 2 / len(sample)
        directions = components[::-1].T
    else:
        variances, directions = np.linalg.eigh((sample - mean).T @ (sample - mean) / max(len(sample), 1))
    matrix = directions[:, -_MAX_COMPONENTS:] / (np.sqrt(max(variances[-_MAX_COMPONENTS:].sum(), 0)) or 1)
    return np.vstack([matrix, -mean @ matrix]).astype(np.float32)


def _encode_features(parser: _ColumnParser, columns: list[FeatureColumn], projections: dict[str, Any]) -> ItemFeatures:
    item_count = len(parser.items.ids)
    tag_indices = get_tag_indices(columns)
    vectors = [np.zeros((item_count, 0), np.float32)]
    entries = []
    tag_counts = np.zeros(item_count, np.int64)
    for name, column in {column.name: column for column in columns}.items():
        parsed = parser.parsed[name]
        if name in projections:
            matrix = projections[name][:-1]
            if (width := parsed.shape[1]) not in (0, len(matrix)):
                raise SeqrecError(f"The vectors in {name!r} have {width} numbers, and the model's {len(matrix)}.")
            parsed = parsed if width else np.full((item_count, len(matrix)), np.nan, np.float32)
            vectors.append(np.nan_to_num(parsed @ matrix + projections[name][-1], posinf=0, neginf=0))
            continue
        rows, indices = _find_tags(column, parsed, list(tag_indices[name]))
        sizes = np.bincount(rows, minlength=item_count)
        indices = np.array([*tag_indices[name].values()])[indices]
        entries.append(((rows, tag_counts[rows] + compute_ordinals(rows)), indices, 1 / sizes[rows]))
        tag_counts += sizes
    tags = np.zeros((item_count, tag_counts.max()), np.int32)
    shares = np.zeros(tags.shape, np.float32)
    for coordinates, indices, weights in entries:
        tags[coordinates] = indices
        shares[coordinates] = weights
    return ItemFeatures(tags, shares, np.hstack(vectors), tuple(columns), projections, parser.units)


def _find_tags(column: FeatureColumn, parsed: Any, vocabulary: list[Any]) -> tuple[IndexArray, IndexArray]:
    """Return ascending item indices, and for each a bin or an index into `vocabulary`."""
    if column.kind == "number":
        rows = np.flatnonzero(~np.isnan(parsed))
        return rows, np.searchsorted(column.values, parsed[rows])
    indices = np.asarray(pc.index_in(parsed[1], pa.array(vocabulary, pa.string())).fill_null(-1))
    rows = parsed[0][indices >= 0]
    keep = compute_ordinals(rows) < _MAX_TAGS_PER_COLUMN
    return rows[keep], indices[indices >= 0][keep]
