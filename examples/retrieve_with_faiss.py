"""Retrieves candidates from a FAISS index, ranks them, and reports the overlap with `recommend`.

pip install faiss-cpu
python examples/retrieve_with_faiss.py RUN events.csv
"""

import sys

import faiss
import pyarrow.compute as pc

import seqrec

K = 10
CANDIDATE_COUNT = 200


def to_matrix(table):
    return table["vector"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)


model = seqrec.Recommender.load(sys.argv[1])
log = model.read(sys.argv[2])

items = model.get_item_vectors()
item_matrix = to_matrix(items)
# A graph index is approximate. IndexFlatIP would be exact.
index = faiss.IndexHNSWFlat(item_matrix.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
index.hnsw.efSearch = CANDIDATE_COUNT
index.add(item_matrix)

users = model.encode_users(log)
_, neighbours = index.search(to_matrix(users), CANDIDATE_COUNT)
item_ids = items["item_id"].to_pylist()
histories = log.histories()
candidates = {}
for user, indices in zip(users["user_id"].to_pylist(), neighbours, strict=True):
    retrieved = {item_ids[index] for index in indices if index >= 0}
    seen = set(histories[user])
    # `rank` scores whatever it is given. Where users repeat items, their own are good candidates.
    candidates[user] = list(retrieved - seen if model.settings.remove_seen else retrieved | seen)

ranked = model.rank(log, candidates).filter(pc.field("rank") <= K)

exact = model.recommend(log, K).filter(pc.field("source") == "model")
shared = ranked.join(exact.select(["user_id", "item_id"]), ["user_id", "item_id"], join_type="inner")
overlap = len(shared) / len(exact)
print(f"Retrieval and rank find {overlap:.1%} of the top {K} of recommend.")
