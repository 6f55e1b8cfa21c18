"""The exported graph against `recommend`, in a process that can import neither seqrec nor torch."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from logs import DAY_SECONDS, START_TIME, make_cyclic_log, make_event_frame, make_item_features, make_recommender

from seqrec import SeqrecError, read_interactions
from seqrec.cli.main import main
from seqrec.models import MODELS

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

INFERENCE_SCRIPT = """
import json, sys
sys.modules["torch"] = sys.modules["seqrec"] = None
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
responses = []
dtypes = {"items": np.int64, "kinds": np.int64, "times": np.float64, "at": np.float64}
for request in json.load(sys.stdin):
    outputs = session.run(None, {name: np.array(values, dtypes[name]) for name, values in request.items()})
    responses.append([x.tolist() for x in outputs])
print(json.dumps(responses))
"""
REQUEST_TIME = START_TIME + 7 * DAY_SECONDS


def pad_rows(rows, fill, pad_left):
    width = max(map(len, rows))
    return [[fill] * (width - len(row)) + row if pad_left else row + [fill] * (width - len(row)) for row in rows]


def make_request(frame, description, pad_left):
    item_indices = {item: index for index, item in enumerate(description["item_ids"])}
    event_type_indices = {event_type: index for index, event_type in enumerate(description["kinds"])}
    users = [events for _, events in frame.groupby("user_id")]
    columns = {
        "items": pad_rows([[item_indices.get(x, -1) for x in user.item_id] for user in users], -1, pad_left),
        "times": pad_rows(
            [list(map(float, user.get("timestamp", [np.nan] * len(user)))) for user in users], 0, pad_left
        ),
        "kinds": pad_rows(
            [[event_type_indices.get(x.lower(), -1) for x in user.get("kind", "?" * len(user))] for user in users],
            0,
            pad_left,
        ),
        "at": [REQUEST_TIME] * len(users),
    }
    return {name: columns[name] for name in description["inputs"]}


def assert_graph_matches_recommend(recommender, path, frames, with_vectors=False, **options):
    description = json.loads(path.with_suffix(".ids.json").read_text())
    requests = [make_request(frame, description, pad_left=index % 2) for index, frame in enumerate(frames)]
    # Two empty histories: with zero event columns, and with padding only.
    for width in (0, 3):
        empty_request = {name: [[-1] * width] * 2 for name in ("items", "times", "kinds")} | {"at": [REQUEST_TIME] * 2}
        requests.append({name: empty_request[name] for name in description["inputs"]})
    logs = [*frames, {0: [], 1: []}, {0: [], 1: []}]
    output = subprocess.check_output(
        [sys.executable, "-c", INFERENCE_SCRIPT, path], input=json.dumps(requests), text=True
    )
    for log, (rows, scores, *vector_outputs) in zip(logs, json.loads(output), strict=True):
        assert len(vector_outputs) == with_vectors
        for vectors in map(np.array, vector_outputs):
            expected_vectors = np.array(recommender.encode_users(log, **options)["vector"].to_pylist())
            assert vectors[vectors.any(1)].ravel() == pytest.approx(expected_vectors.ravel(), abs=2e-4)
        expected = recommender.recommend(log, **options)
        rows = np.array(rows)
        assert np.array(scores)[rows >= 0] == pytest.approx(expected["score"].to_numpy(), abs=2e-4)
        assert [description["item_ids"][row] for row in rows[rows >= 0]] == expected["item_id"].to_pylist()
    assert {node.domain for node in onnx.load(path).graph.node} == {""}


@pytest.mark.parametrize("name", MODELS)
def test_export_matches_recommend_with_times_event_types_features_and_cooccurrence(name, tmp_path):
    frame = make_event_frame()
    recommender = make_recommender(
        name, max_len=8, request_time=True, remove_seen=False, target_kinds="purchase", epochs=1
    )
    recommender.fit(read_interactions(frame, kind_column="kind"), items=make_item_features(45), refit=False)
    assert recommender.metrics["count_weights"]
    path = tmp_path / "model.onnx"
    recommender.export(path, user_vectors=True)
    subset = frame[frame.user_id < 9].copy()
    subset.loc[subset.index[[3, 20]], "item_id"] = 999
    subset.loc[subset.user_id == 4, "item_id"] = 999
    assert_graph_matches_recommend(
        recommender, path, [frame, subset, frame[:1], subset[["user_id", "item_id"]]], True, at=REQUEST_TIME
    )
    input_names = json.loads(path.with_suffix(".ids.json").read_text())["inputs"]
    onnx.utils.extract_model(path, tmp_path / "encoder.onnx", input_names, ["user_vectors"])
    assert [output.name for output in onnx.load(tmp_path / "encoder.onnx").graph.output] == ["user_vectors"]


def test_export_command_handles_fewer_unseen_items_than_k(tmp_path):
    frame = make_event_frame(items=12)[["user_id", "item_id"]].drop_duplicates()
    recommender = make_recommender(counts=False, remove_seen=True).fit(frame, refit=False)
    recommender.save(tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "m.onnx"), "-k", "7"]) == 0
    assert_graph_matches_recommend(recommender, tmp_path / "m.onnx", [frame, frame[:2]], k=7)
    content = (tmp_path / "m.onnx").read_bytes()
    local_directories = [Path(__file__).parents[2] / "seqrec", Path(torch.__file__).parent, tmp_path]
    assert [directory for directory in local_directories if bytes(directory) in content] == []


def test_export_rejects_wrong_file_extension(tmp_path):
    with pytest.raises(SeqrecError, match=r"must end in \.onnx"):
        make_recommender(epochs=1).fit(make_cyclic_log(), refit=False).export(tmp_path / "model.json")
