"""Item features in the form that models take. Imports no Arrow."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .histories import IndexArray


class FeatureColumn(NamedTuple):
    """How one column of an item table was read, so that later tables are encoded in the same way.

    The tags that an update adds to a column form another `FeatureColumn` with the same name, after all existing ones.
    """

    name: str
    kind: str  # category, list, number, vector or text
    values: list[Any]  # category and list: the tags; number: the bin edges; vector and text: the source columns


class ItemFeatures(NamedTuple):
    """Categories, lists and binned numbers are encoded as tags. Vectors and text form one vector per item."""

    tags: NDArray[np.int32]  # [items, max tags per item]
    shares: NDArray[np.float32]  # the same shape: 1 / the item's tag count in that column; 0 for padding
    vectors: NDArray[np.float32]  # [items, width], 0 where missing
    columns: tuple[FeatureColumn, ...]
    projections: Mapping[str, NDArray[np.float32]]  # by column: [its width + 1, components], the offset last
    units: Mapping[str, str] = MappingProxyType({})  # by column: the unit of its numbers, or an empty string

    @property
    def tag_count(self) -> int:
        return sum(map(len, get_tag_indices(self.columns).values()))

    def take(self, items: IndexArray | slice) -> "ItemFeatures":
        return self._replace(tags=self.tags[items], shares=self.shares[items], vectors=self.vectors[items])

    @property
    def empty(self) -> "ItemFeatures":
        return self.take(slice(0))

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {"tags": self.tags, "shares": self.shares, "vectors": self.vectors}
        arrays |= {f"unit/{name}": np.array([*unit.encode()], np.uint8) for name, unit in self.units.items() if unit}
        return arrays | {f"projection/{name}": matrix for name, matrix in self.projections.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], columns: list[Any]) -> "ItemFeatures":
        projections = {name.partition("/")[2]: x for name, x in arrays.items() if name.startswith("projection/")}
        units = {name.partition("/")[2]: bytes(x).decode() for name, x in arrays.items() if name.startswith("unit/")}
        feature_columns = tuple(FeatureColumn(*column) for column in columns)
        return cls(arrays["tags"], arrays["shares"], arrays["vectors"], feature_columns, projections, units)

    def resize(self, items: int, other: "ItemFeatures | None" = None, rows: IndexArray | None = None) -> "ItemFeatures":
        """Zero-pad to `items` rows, then overwrite the rows `rows` with `other`, and take its columns."""
        arrays: dict[str, Any] = {}
        for name in ("tags", "shares", "vectors"):
            old = getattr(self, name)
            new = getattr(other or self, name)
            arrays[name] = np.pad(old, [(0, items - len(old)), (0, max(0, new.shape[1] - old.shape[1]))])
            if rows is not None:
                arrays[name][rows] = np.pad(new, [(0, 0), (0, arrays[name].shape[1] - new.shape[1])])
        return (other or self)._replace(**arrays)


def get_tag_indices(columns: Iterable[FeatureColumn]) -> dict[str, dict[Any, int]]:
    """Return {column name: {tag or bin number: row of the tag embedding table}}."""
    indices = defaultdict[str, dict[Any, int]](dict)
    tag_count = 0
    for name, feature_type, values in columns:
        if feature_type in ("category", "list", "number"):
            tags = range(len(values) + 1) if feature_type == "number" else values
            indices[name] |= {tag: tag_count + index for index, tag in enumerate(tags)}
            tag_count += len(tags)
    return dict(indices)
