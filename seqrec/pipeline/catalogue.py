"""Adds items to a trained model, and removes items from it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config.settings import Settings
from ..cooccurrence.tables import select_items
from ..data.features import ItemFeatures
from ..data.histories import IndexArray
from ..data.id_lists import to_id_list
from ..data.id_map import IdMap
from ..errors import SeqrecError
from ..models import SequenceModel
from ..runtime.randomness import fork_random_state
from ..storage.bundle import ModelBundle

_RARE_ITEM_SHARE = 0.05


@torch.no_grad()
def resize_item_embeddings(
    bundle: ModelBundle, settings: Settings, features: ItemFeatures | None, popularity: IndexArray, will_train: bool
) -> SequenceModel:
    """Return a copy of the model with a row for each item of `popularity`.

    A new item starts from its features, or else from a random row. If it will not be trained, it gets the mean row of
    the rarest items, which is what training makes of an item without events.
    """
    model = _create_model(bundle, len(popularity), settings, features)
    state = model.state_dict()
    if features is not None:
        for table in model.item_tables:
            table.zero_()
    rare_items = np.argsort(bundle.popularity, kind="stable")[: 1 + int(_RARE_ITEM_SHARE * len(bundle.popularity))]
    for name, tensor in bundle.model.state_dict().items():
        if _has_other_shape(state[name], tensor):
            new_rows = state[name][len(tensor) :]
            if not will_train and features is None and tensor.is_floating_point():
                new_rows = tensor[rare_items].mean(0).expand_as(new_rows)
            tensor = torch.cat([tensor, new_rows])
        state[name] = tensor
    model.load_state_dict(state)
    model.mark_trained(torch.from_numpy(popularity > 0))
    if will_train:
        model.set_popularity(torch.from_numpy(popularity))
    return model


def find_remaining_items(item_map: IdMap, removed_ids: Any) -> IndexArray:
    ids = to_id_list(removed_ids, "remove_items")
    removed = item_map.to_indices(ids)
    if len(ids) and removed.max() < 0:
        raise SeqrecError(f"The model has none of the {len(ids):,} ids in remove_items, such as {ids[0].as_py()!r}.")
    remaining = np.setdiff1d(np.arange(len(item_map)), removed)
    if not len(remaining):
        raise SeqrecError(f"remove_items would remove all {len(item_map):,} items of the model.")
    return remaining


def select_bundle_items(bundle: ModelBundle, items: IndexArray, settings: Settings) -> ModelBundle:
    """Return the model with only the ascending `items`. Their scores are unchanged."""
    features = bundle.features and bundle.features.take(items)
    model = _create_model(bundle, len(items), settings, features)
    state = model.state_dict()
    source = bundle.model.state_dict()
    model.load_state_dict({name: x[items] if _has_other_shape(state[name], x) else x for name, x in source.items()})
    cooccurrence = bundle.cooccurrence
    if cooccurrence:
        tables = select_items(cooccurrence.tables, items)
        cooccurrence = replace(cooccurrence, tables=tables, trained_totals=cooccurrence.network_totals[items])
    return replace(
        bundle,
        model=model.eval(),
        item_map=IdMap(bundle.item_map.ids.take(items)),
        popularity=bundle.popularity[items],
        fallback_popularity=bundle.fallback_popularity[items],
        features=features,
        cooccurrence=cooccurrence,
    )


def _create_model(
    bundle: ModelBundle, item_count: int, settings: Settings, features: ItemFeatures | None
) -> SequenceModel:
    with fork_random_state(torch.device(settings.device)):
        torch.manual_seed(settings.seed)
        return type(bundle.model).from_run_settings(item_count, settings, features).to(settings.device)


def _has_other_shape(tensor: Tensor, source: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.shape != source.shape
