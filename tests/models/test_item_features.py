"""Item tables: how they are read, and what they let a model do."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from logs import make_cyclic_log, make_item_features, make_recommender

from seqrec import Recommender, SeqrecError, read_items
from seqrec.data.reading import item_text
from seqrec.data.reading.item_columns import infer_type
from seqrec.data.reading.item_features import fit_features
from seqrec.models import MODELS

GROUPS = 8
SIZE = 9
LEARNING = {"epochs": 10, "patience": 0, "averaging": 0, "dropout": 0.3}
TOPICS = ["dog food", "guitar strings", "running shoes", "garden hose", "baby bottle", "red wine", "car tyre", "laptop"]


def make_grouped_histories(users=300):
    """Each user interacts with one group of items. Each group's last item has no event."""
    rng = np.random.default_rng(0)
    return {user: (user % GROUPS + GROUPS * rng.permutation(SIZE - 1)[:6]).tolist() for user in range(users)}


def make_item_table(column_type):
    groups = np.arange(GROUPS * SIZE) % GROUPS
    columns = {
        "category": [f"g{group}" for group in groups],
        "list": [f"a{group % 2}|b{group // 2}" for group in groups],
        "number": 1.5 + groups**2,
        "vector": np.eye(GROUPS)[groups] + np.random.default_rng(0).normal(0, 0.05, (len(groups), GROUPS)),
        "text": [f"A good {TOPICS[group]}, number {item}" for item, group in enumerate(groups)],
    }
    return {"item_id": np.arange(len(groups)), "about": columns[column_type]}


def check_new_items(model):
    new = list(range(GROUPS * (SIZE - 1), GROUPS * SIZE))
    result = model.recommend({group: [group, group + GROUPS] for group in range(GROUPS)}, 1, allow=new)
    assert result["item_id"].to_pylist() == new
    after_new = model.recommend({group: [item] for group, item in enumerate(new)}, 1)
    assert after_new["source"].to_pylist() == ["model"] * GROUPS
    assert np.mean(after_new["item_id"].to_numpy() % GROUPS == np.arange(GROUPS)) > 0.8


@pytest.mark.parametrize("column_type", ["category", "list", "number", "vector", "text"])
def test_item_without_events_is_recommended_and_encoded(column_type, tmp_path):
    if column_type == "text":
        assert not item_text.get_text_unavailable_reason("any") or pytest.skip("needs sentence-transformers")
    table = make_item_table(column_type)
    make_recommender(**LEARNING).fit(make_grouped_histories(), items=table, refit=False, out=tmp_path)
    assert infer_type("about", read_items(table).get_column("about")) == column_type
    check_new_items(Recommender.load(tmp_path))


@pytest.mark.parametrize(
    "name, settings",
    [*((name, {}) for name in MODELS if name != "sasrec"), ("sasrec", {"loss": "sampled_softmax", "update": "rows"})],
    ids=str,
)
def test_features_work_with_every_model_and_row_updates(name, settings):
    model = make_recommender(name, **LEARNING | {"epochs": 16}, **settings).fit(
        make_grouped_histories(), items=make_item_table("category"), refit=False
    )
    check_new_items(model)
    assert not model.model.items[model.item_ids.to_numpy() >= GROUPS * (SIZE - 1)].any()


def test_text_is_skipped_with_a_note_without_its_package(monkeypatch):
    monkeypatch.setattr(item_text, "find_spec", lambda name: None)
    model = make_recommender(epochs=1).fit(make_grouped_histories(), items=make_item_table("text"), refit=False)
    assert any("seqrec[text]" in note for note in model.metrics["notes"])


CLEAN = """item_id,brand,genres,price,added
1,Acme,Drama|War,10.5,2024-01-31
2,Acme,Drama,3.25,2023-05-01
3,Bolt,War|Comedy,,2022-07-15
4,Bolt,Comedy,99.0,
"""


def extract_features(source, **options):
    features, *_ = fit_features(items := read_items(source, **options), "none")
    return items.ids.cast("string").to_pylist(), [x[1:] for x in features.columns], features.tags.tolist()


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: re.sub(r",(\d+\.\d+)", r",$\1", re.sub(r"(\d{4})-(\d\d)-(\d\d)", r"\3/\2/\1", text)),
        lambda text: "Our catalogue\n\n" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace("item_id", "ID").replace("2,Acme", "2, ACME ").replace(",,", ",NA,"),
    ],
)
def test_item_file_variant_matches_reference(change, tmp_path):
    (clean := tmp_path / "clean.csv").write_text(CLEAN)
    (saved := tmp_path / "saved.csv").write_text(change(CLEAN))
    assert [column_type for column_type, _ in extract_features(clean)[1]] == ["category", "list", "number", "number"]
    assert (
        extract_features(saved)
        == extract_features(clean)
        == extract_features(pd.read_csv(clean))
        == extract_features(pl.read_csv(clean))
    )


def test_columns_option_overrides_type():
    _, columns, _ = extract_features(
        make_item_features(), columns={"price": "skip", "tags": "skip", "vector": "skip", "shelf": "list"}
    )
    assert [column_type for column_type, _ in columns] == ["list"]


@pytest.mark.parametrize(
    "items, message",
    [
        ({"item_id": ["x", "y"], "a": ["p", "p"]}, "none of the log's items"),
        ({"name": [1, 2], "a": ["p", "p"]}, "no item column"),
        ({"item_id": [1, 2], "v": [[0.5, 1.5], [0.5]]}, "the item 2 has 1 numbers, and others 2"),
        ({"item_id": [1, 2, 3], "d": ["2024-02-27", "", "2024-02-31"]}, "of the item 3, '2024-02-31' is not a date"),
        ({"item_id": [1, 2], "d": ["01/02/2024", "03/04/2024"]}, "of the item 1, .*2024-01-31"),
        ({"item_id": [1, None], "a": ["p", "p"]}, "row 2"),
    ],
)
def test_invalid_table_error_names_cause(items, message):
    with pytest.raises(SeqrecError, match=message):
        make_recommender().fit(make_cyclic_log(), items=items)


def test_resume_rejects_other_features(tmp_path):
    make_recommender(epochs=1).fit(make_cyclic_log(), items=make_item_features(), refit=False, out=tmp_path)
    assert (
        len(
            make_recommender()
            .fit(make_cyclic_log(), items=make_item_features(), refit=False, out=tmp_path, resume=True)
            .history
        )
        == 2
    )
    with pytest.raises(SeqrecError, match="other data or item features"):
        make_recommender().fit(
            make_cyclic_log(), items=make_item_features() | {"price": -np.arange(40.5)[:40]}, out=tmp_path, resume=True
        )


def test_update_learns_new_category_values(tmp_path):
    table = {name: list(values) for name, values in make_item_table("category").items()}
    histories = make_grouped_histories()
    is_old = [item % GROUPS < GROUPS - 2 for item in table["item_id"]]
    old_histories = {user: items for user, items in histories.items() if is_old[user % GROUPS]}
    make_recommender(**LEARNING).fit(
        old_histories, items=pd.DataFrame(table)[is_old], refit=False, out=tmp_path / "old"
    )
    Recommender.load(tmp_path / "old").partial_fit(histories, table, epochs=20, out=tmp_path / "new")
    check_new_items(Recommender.load(tmp_path / "new"))
