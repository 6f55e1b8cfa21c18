"""Item tables in their publishers' layouts, and the tables of updates."""

import json
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from seqrec import SeqrecError, read_items
from seqrec.data.features import ItemFeatures, get_tag_indices
from seqrec.data.id_map import IdMap
from seqrec.data.reading.item_catalogue import update_item_features
from seqrec.data.reading.item_columns import infer_type, parse_measurements
from seqrec.data.reading.item_features import fit_features

NAN = np.nan


def get_tags(features, name):
    """Return each item's tags or bin numbers in the column `name`."""
    names = {index: tag for tag, index in get_tag_indices(features.columns)[name].items()}
    rows = zip(features.tags, features.shares, strict=True)
    return [[names[index] for index in tags[shares > 0] if index in names] for tags, shares in rows]


def fit_table(source, **options):
    return fit_features(read_items(source, **options), "none")


CATEGORIES = [[["Beauty", "Hair, Nails"], ["Beauty", "Skin"]], [["Beauty", "Hair, Nails"]], [["Skin"]], []]
RECORDS = [{"asin": f"0{index}", "categories": paths} for index, paths in enumerate(CATEGORIES)]


@pytest.mark.parametrize("columns", [None, {"categories": "list"}, {"categories": "category"}])
@pytest.mark.parametrize("format_record", [json.dumps, repr, lambda record: repr(record).replace("{'", "{u'")])
def test_nested_lists_are_read_from_json_and_python_lines(read, format_record, columns):
    features = read("\n".join(map(format_record, RECORDS)), fit_table, columns=columns).features
    expected = [{"beauty", "hair, nails", "skin"}, {"beauty", "hair, nails"}, {"skin"}, set()]
    assert [*map(set, get_tags(features, "categories"))] == expected


def test_nested_lists_in_csv_match_typed_lists(read):
    features = read(pd.DataFrame(RECORDS).to_csv(), fit_table).features
    assert get_tags(features, "categories") == get_tags(fit_table(pd.DataFrame(RECORDS)).features, "categories")


def test_python_lines_are_not_executed(read):
    with pytest.raises(SeqrecError, match="line 2: JSON Lines needs"):
        read("{'id': 1}\n{'id': len('ab')}\n", read_items)


def test_field_types_may_change_between_blocks(read, monkeypatch):
    monkeypatch.setattr("seqrec.data.reading.files.BLOCK_BYTES", 500)
    records = [{"id": str(index), "price": index + 0.99, "rank": {"Toys": index}} for index in range(200)]
    records += [{"id": "200", "price": "Free To Play"}, {"price": 1.99}]
    result = read("\n".join(map(repr, records)), fit_table)
    assert [(x.name, x.kind) for x in result.features.columns] == [("price", "number"), ("rank.Toys", "number")]
    assert "1 rows of the item table have no item id" in result.notes[0]
    assert "'price', 1 cells, such as 'Free To Play', are read as missing" in result.notes[1]


@pytest.mark.parametrize(
    "cells, expected, problem",
    [
        (["$7.50", "$1,249.00", "3", None], [7.5, 1249, 3, NAN], None),
        (["7.5", "$1,249.00", "3.25"], [7.5, 1249, 3.25], None),
        (["Free To Play", "$7.50 - $19.00", "$2.50", "$4", "$5"], [NAN, NAN, 2.5, 4, 5], "2 cells"),
        (["1 ounce", "1.6 ounces", "2 pounds"], [1, 1.6, NAN], "1 cells, such as '2 pounds'"),
        (["$7", "$14", "$7"], [7, 14, 7], None),
        (["1.299", "12,50", "8"], [1299, 12.5, 8], None),
        (["1.299,00 €", "12,50 €", "1\xa0300 €", "5,- €"], [1299, 12.5, 1300, 5], None),
        (["₹1,29,999", "₹1,099", "₹399"], [129999, 1099, 399], None),
        (["Rs.500", "Rs. 12.50"], [500, 12.5], None),
        (["1.299", "12.50", "-1e-2", "+3"], [1.299, 12.5, -0.01, 3], None),
        (["1,299", "8"], [1299, 8], "ambiguous. '1,299' is read as 1299"),
        (["Soon", "1970-01-02", "0000-00-00", "1970-01-01"], [NAN, 86_400e6, NAN, 0], "2 cells"),
    ],
)
def test_numbers_are_parsed_and_invalid_cells_counted(cells, expected, problem):
    problems = []
    values = pa.chunked_array([cells])
    assert infer_type("x", values) == "number"
    np.testing.assert_array_equal(parse_measurements(values, "", problems)[0], expected)
    assert [problem in text for text in problems] == [True] * bool(problem)


@pytest.mark.parametrize(
    "name, cells, expected",
    [
        ("department_no", range(1000, 1040), "category"),
        ("DepartmentNo", range(1000, 1040), "category"),
        ("casino", range(1000, 1040), "number"),
        ("year", ["unknown", *map(str, range(1980, 2020))], "number"),
        ("runtime", [f"{n} min" for n in range(80, 120)], "number"),
        ("shelf", [f"shelf {n}" for n in range(40)], "category"),
        ("size", ["36", "38", "XL"], "category"),
        ("x", [f"{100 + n % 3},{200 + n % 2},300" for n in range(40)], "list"),
        ("x", ["1|2", *map(str, range(40))], "list"),
        ("views", [f"{n},234,567" for n in range(1, 40)], "number"),
        ("x", ["[0.5 1.5]", "[2.5 1e-3]"], "vector"),
        ("description", [["It is red.", "It fits."], []], "text"),
        ("features", [["Made of pure organic cotton", "Fits in any overhead locker"]], "text"),
        ("features", ["['Made of pure organic cotton', 'Fits in any overhead locker']"], "text"),
        ("cast", [["Robert De Niro", "Samuel L. Jackson"]], "list"),
    ],
)
def test_column_type_is_inferred(name, cells, expected):
    assert infer_type(name, pa.chunked_array([list(cells)])) == expected


def test_unsupported_column_is_reported():
    table = {"id": [1, 2, 3], "brand": ["a", "a", "b"], "image": [b"\xff"] * 3}
    assert "image" in fit_table(table).notes[0]
    with pytest.raises(SeqrecError, match="Cannot read the item column 'image' as list"):
        fit_table(table, columns={"image": "list"})


def test_tags_are_collected_from_all_rows_of_item(read):
    rows = "7,1,funny,1700000001\n8,2,Funny,1700000002\n8,1,dark,1700000003\n9,1,dark,1700000004\n9,3,dark,1700000005\n"
    features = read("userId,movieId,tag,timestamp\n" + rows, fit_table).features
    assert [(column.name, column.kind) for column in features.columns] == [("tag", "list")]
    assert get_tags(features, "tag") == [["dark", "funny"], ["funny"], ["dark"]]


def test_correction_replaces_earlier_row(tmp_path):
    table = pd.DataFrame({"id": range(20), "brand": ["a", "b"] * 10})
    corrected = pd.concat([table, table[:1].assign(brand="b")])
    assert get_tags(fit_table(corrected).features, "brand")[0] == ["b"]
    assert get_tags(fit_table(corrected, columns={"brand": "list"}).features, "brand")[0] == ["a", "b"]
    table.to_csv(tmp_path / "1.csv")
    table.assign(brand=["b", "a"] * 10).to_csv(tmp_path / "2.csv")
    assert get_tags(fit_table(tmp_path).features, "brand") == [["b"], ["a"]] * 10


def test_property_value_rows_are_rejected(read):
    with pytest.raises(SeqrecError, match=r"'property' and 'value'.*Pivot"):
        read("timestamp,itemid,property,value\n1,5,categoryid,1338\n2,5,888,n15360.000\n3,6,888,7\n", read_items)


def make_table(**overrides):
    weights = [f"{index + 1.5} ounces" for index in range(6)]
    return {"id": [f"0{index}" for index in range(6)], "brand": list("aabbcd"), "weight": weights} | overrides


def update_features(table, state=None):
    """Update the stored form of `state`, which defaults to the item map and features of `make_table()`."""
    item_map, features = state or (IdMap(pa.array(make_table()["id"])), fit_table(make_table()).features)
    stored = ItemFeatures.from_arrays(features.arrays, json.loads(json.dumps(features.columns)))
    item_map, result = update_item_features(item_map, stored, read_items(table), "none")
    return item_map, result.features


def test_update_appends_new_tags_after_existing_ones():
    _, old = state = update_features(make_table())
    assert old.columns == fit_table(make_table()).features.columns
    for item, brand in (("06", "e"), ("07", "f"), ("08", "e")):
        state = update_features({"id": [item], "brand": [brand], "weight": ["1 pound"]}, state)
    new = state[1]
    assert get_tags(new, "brand") == [["a"], ["a"], ["b"], ["b"], [], [], ["e"], ["f"], ["e"]]
    assert new.tags[6:, 0].tolist() == [old.tag_count, old.tag_count + 1, old.tag_count]
    np.testing.assert_array_equal(new.tags[:6], old.tags)
    assert get_tags(new, "weight")[6:] == [[]] * 3  # the model's unit is ounces


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"id": list(range(6))}, "spells 6 known ids differently: 0 for '00'"),
        ({"brand": ["A Inc", "A Inc", "B Inc", "B Inc", "c", "d"]}, "'brand', 4 items would lose every value"),
        ({"weight": [None] * 6}, "'weight', 6 items would lose every value"),
    ],
)
def test_update_rejects_respelled_table(overrides, message):
    with pytest.raises(SeqrecError, match=message):
        update_features(make_table(**overrides))


def test_update_accepts_some_changed_values():
    assert get_tags(update_features(make_table(brand=list("aaeecd")))[1], "brand")[:4] == [["a"], ["a"], ["e"], ["e"]]


def test_time_is_linear_in_column_count():
    def measure_seconds(column_count):
        table = {"id": range(20)} | {f"e{index}": vectors[index] for index in range(column_count)}
        start = time.thread_time()
        features = fit_table(table).features
        assert np.mean(np.sum(features.vectors**2, 1)) == pytest.approx(1, abs=1e-3)
        return time.thread_time() - start

    vectors = np.random.default_rng(0).normal(size=(3000, 20))
    assert measure_seconds(3000) < 20 * measure_seconds(300)
