"""Small synthetic logs, and settings that train on them quickly."""

import numpy as np
import pandas as pd

from seqrec import Recommender

SMALL_SETTINGS = {"dim": 16, "blocks": 1, "epochs": 2, "batch_size": 32, "dropout": 0.1, "learning_rate": 1e-2}


def make_cyclic_log(users=100, items=40, seed=0):
    """Return {user: items}, in which item i is always followed by item (i + 1) % `items`."""
    rng = np.random.default_rng(seed)
    return {user: ((rng.integers(items) + np.arange(rng.integers(5, 15))) % items).tolist() for user in range(users)}


def make_random_log(users=100, items=40, seed=0):
    rng = np.random.default_rng(seed)
    return {user: rng.permutation(items)[: rng.integers(5, 15)].tolist() for user in range(users)}


def get_small_settings(model):
    """Omit `blocks` if `model` is a custom class, which lacks that setting."""
    return {name: value for name, value in SMALL_SETTINGS.items() if isinstance(model, str) or name != "blocks"}


def make_recommender(model="sasrec", **settings):
    return Recommender(model, **get_small_settings(model) | settings)


def write_histories(path, histories):
    path.write_text("".join(" ".join(map(str, [user, *items])) + "\n" for user, items in histories.items()))
    return str(path)


def to_event_columns(visits):
    """Convert {user: [the items at each timestamp]} to user_id, item_id and timestamp columns."""
    rows = [(user, item, time) for user, lists in visits.items() for time, items in enumerate(lists) for item in items]
    return dict(zip(("user_id", "item_id", "timestamp"), map(list, zip(*rows, strict=True)), strict=True))


def make_basket_visits(users=200, orders=4, seed=0):
    """Return {user: visits}. Each visit is a random one of 50 fixed baskets of three items."""
    rng = np.random.default_rng(seed)
    return {
        user: [[3 * n, 3 * n + 1, 3 * n + 2] for n in rng.permutation(50)[:orders].tolist()] for user in range(users)
    }


DAY_SECONDS = 86_400
START_TIME = 1_700_000_000


def make_event_frame(users=120, items=40, days=6, seed=0):
    """Return timestamped events: item i is followed by i + 1 after a short gap, and by i + 10 after a long one."""
    rng = np.random.default_rng(seed)
    rows = []
    for user in range(users):
        item = int(rng.integers(items))
        time = START_TIME + int(rng.integers(DAY_SECONDS))
        while time < START_TIME + days * DAY_SECONDS:
            rows.append((user, item, time, "Purchase" if item % 4 == 0 else "view"))
            is_long_gap = rng.random() < 0.5
            item = (item + (10 if is_long_gap else 1)) % items
            time = time + int((DAY_SECONDS if is_long_gap else 60) * (1 + rng.random()))
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "kind"])


def make_item_features(items=40):
    """Return an item table with every column type except text."""
    ids = np.arange(items)
    return {
        "item_id": ids,
        "shelf": [f"shelf {item % 10}" for item in ids],
        "tags": [[f"a{item % 2}", f"b{item % 5}"] for item in ids],
        "price": ids * 1.5,
        "vector": np.stack([np.cos(ids), np.sin(ids), ids % 3], 1).astype(np.float32),
    }
