"""A shop's daily cycle: train, serve, update with the next day's events and new items, export, and serve from ONNX.

Needs `pip install ".[onnx]" onnxruntime`. Run it in an empty directory.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime

import seqrec

SECONDS_PER_DAY = 86_400
START_TIME = 1_700_006_400
CATEGORY_COUNT = 10


def make_item_table(item_count: int) -> dict[str, list]:
    return {
        "item_id": [f"item {item}" for item in range(item_count)],
        "category": [f"category {item % CATEGORY_COUNT}" for item in range(item_count)],
    }


def generate_events(days: range, item_count: int) -> dict[str, list]:
    """Return a log in which each customer buys two items a day, always from the same category."""
    rng = np.random.default_rng(days.start)
    events = {"user_id": [], "item_id": [], "timestamp": []}
    for day in days:
        for user in range(200):
            category_items = np.arange(user % CATEGORY_COUNT, item_count, CATEGORY_COUNT)
            for item in rng.choice(category_items, 2, replace=False):
                events["user_id"].append(f"customer {user}")
                events["item_id"].append(f"item {item}")
                events["timestamp"].append(START_TIME + day * SECONDS_PER_DAY + int(rng.integers(SECONDS_PER_DAY)))
    return events


model = seqrec.Recommender(dim=32, epochs=8).fit(generate_events(range(5), 80), items=make_item_table(80))
model.save("monday")

model = seqrec.Recommender.load("monday")
request_time = START_TIME + 6 * SECONDS_PER_DAY
history = {"user_id": ["visitor"] * 2, "item_id": ["item 3", "item 13"], "timestamp": [request_time] * 2}
print("Monday:", model.recommend(history, exclude=["item 23"])["item_id"].to_pylist())

model.partial_fit(generate_events(range(5, 6), 100), items=make_item_table(100), out="tuesday")
print("NDCG@10 of Monday's model on Tuesday's events:", model.metrics["updates"][-1]["before"]["test"]["ndcg@10"])
seqrec_items = model.recommend(history)["item_id"].to_pylist()
model.export("model.onnx")

# The rest needs neither seqrec nor torch.
item_ids = json.loads(Path("model.ids.json").read_text())["item_ids"]
item_indices = {item: index for index, item in enumerate(item_ids)}
inputs = {
    "items": np.array([[item_indices.get(item, -1) for item in history["item_id"]]]),
    "times": np.array([history["timestamp"]], np.float64),
}
top_items, _ = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
onnx_items = [item_ids[index] for index in top_items[0]]
print("Tuesday:", onnx_items)
