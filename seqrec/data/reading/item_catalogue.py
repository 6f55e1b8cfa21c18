"""Join an item table to the items of a log, or to those of a trained model."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import SeqrecError
from ..features import ItemFeatures, get_tag_indices
from ..id_map import IdMap
from ..interactions import Interactions
from .item_features import FeatureResult, fit_features, transform_features
from .items import Items


def add_item_table(log: Interactions, items: Items | None, text_model: str) -> tuple[Interactions, FeatureResult]:
    """Return the log with the table's other items and notes appended, and the features of all its items."""
    if items is None:
        return log, FeatureResult(None, [], [])
    log_map = IdMap(log.item_ids)
    match_count = int((log_map.to_indices(items.ids) >= 0).sum())
    if not match_count:
        examples = f"Its ids look like {items.ids[0].as_py()!r}, and the log's like {log.item_ids[0].as_py()!r}."
        raise SeqrecError(f"The item table has none of the log's items. {examples}")
    item_map, result = update_item_features(log_map, None, items, text_model)
    if result.features is not None:
        result.notes.append(
            f"The item table has {match_count:,} of the log's {len(log_map):,} items, and "
            f"{len(item_map) - len(log_map):,} others, which can be recommended too."
        )
    return replace(log, item_ids=item_map.ids, notes=(*log.notes, *result.notes)), result


def update_item_features(
    item_map: IdMap, features: ItemFeatures | None, items: Items | None, text_model: str
) -> tuple[IdMap, FeatureResult]:
    """Return `item_map` extended by the table's items, and a model's `features` overwritten with the table's."""
    if items is None:
        return item_map, FeatureResult(features and features.resize(len(item_map)), [], [])
    _check_id_spelling(item_map, items.ids)
    extended = item_map.extend(items.ids)
    indices = extended.to_indices(items.ids)
    if features is None:
        result = fit_features(items, text_model)
    else:
        result = transform_features(features, items, indices >= len(features.tags), text_model)
    if result.features is None:
        return item_map, result
    merged = (features or result.features.empty).resize(len(extended), result.features, indices)
    if features is not None:
        _check_retained_tags(features, merged, indices[indices < len(features.tags)])
    return extended, result._replace(features=merged)


def _check_id_spelling(item_map: IdMap, ids: pa.Array) -> None:
    """Reject ids that would duplicate known items because they differ in leading zeros or letter case."""
    indices = item_map.to_indices(ids)
    unknown = ids.filter(indices < 0)
    unlisted = item_map.ids.filter(~np.isin(np.arange(len(item_map)), indices))
    matches = pc.index_in(*(pc.utf8_lower(pc.utf8_ltrim(x.cast(pa.string()), "0")) for x in (unknown, unlisted)))
    if len(rows := np.flatnonzero(matches.is_valid())) > np.count_nonzero(indices >= 0) / 100:
        example = f"{unknown[rows[0]].as_py()!r} for {unlisted[matches[rows[0]].as_py()].as_py()!r}"
        raise SeqrecError(f"The item table spells {len(rows):,} known ids differently: {example}. Load ids as text.")


def _check_retained_tags(old: ItemFeatures, new: ItemFeatures, listed: np.ndarray) -> None:
    """Reject an update after which most of the `listed` items have no trained value in some column."""
    vocabularies = get_tag_indices(old.columns)
    tag_columns = np.zeros(old.tag_count, np.int64)
    for index, vocabulary in enumerate(vocabularies.values()):
        tag_columns[list(vocabulary.values())] = index
    before, after = np.zeros((2, len(new.tags), len(vocabularies)), bool)
    for has_value, features in ((before, old), (after, new)):
        rows, positions = np.nonzero((features.shares > 0) & (features.tags < old.tag_count))
        has_value[rows, tag_columns[features.tags[rows, positions]]] = True
    erased = (before & ~after).sum(0)
    for index in np.flatnonzero((erased > before.sum(0) / 4) & (erased > 0.8 * before[listed].sum(0))):
        name = list(vocabularies)[index]
        problem = f"In the item column {name!r}, {erased[index]:,} items would lose every value that the model knows"
        raise SeqrecError(f"{problem}. Spell the values as in the training table, or train a new model with fit.")
