"""`attention_weights` against the attention that serving computes."""

import pytest
import torch
from logs import DAY_SECONDS, START_TIME, make_event_frame, make_recommender
from torch.testing import assert_close

from seqrec import read_interactions
from seqrec.kernels import flash_packed_attn
from seqrec.models import MODELS, SASRec, blocks, hstu


@pytest.mark.parametrize("name", MODELS)
def test_attention_weights_reproduce_served_attention(name, monkeypatch):
    frame = make_event_frame(users=40)
    recommender = make_recommender(name, blocks=2, max_len=6, request_time=True, epochs=1, learning_rate=0.05)
    recommender.fit(read_interactions(frame, kind_column="kind"), refit=False)
    events = frame[frame.user_id == frame.user_id.mode()[0]]
    assert len(events) > 6
    at = START_TIME + 9 * DAY_SECONDS
    history = [recommender.item_ids.to_pylist().index(item) for item in events.item_id]
    model = recommender.model.train()
    (weights,) = model.attention_weights([history], [events.timestamp], kinds=[events.kind], at=[at])
    assert model.training and weights.shape == (2, 2, 6, 6)
    assert not torch.allclose(model.attention_weights([history], kinds=[events.kind])[0], weights)
    calls = []

    def record_call(q, k, v, *arguments, **options):
        calls.append((v, flash_packed_attn(q, k, v, *arguments, **options)))
        return calls[-1][1]

    monkeypatch.setattr(hstu if name == "hstu" else blocks, "flash_packed_attn", record_call)
    model.eval()
    recommender.recommend(events, at=at)
    for block_weights, (values, expected) in zip(weights, calls, strict=True):
        assert_close(torch.einsum("hqk,khd->qhd", block_weights, values), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"histories": [[]]}, "empty history"),
        ({"times": []}, "each of 1 histories; got 0"),
        ({"times": [[START_TIME]]}, "2 events; got 1"),
        ({"times": [[1, 2]]}, "Unix times"),
        ({"times": [["2024-01-01", "2024-01-02"]]}, "Unix times"),
        ({"at": [START_TIME]}, "no request_time"),
    ],
)
def test_attention_weights_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        SASRec(5, gaps=True).attention_weights(**{"histories": [[1, 2]]} | arguments)


def test_attention_weights_rejects_model_without_attention():
    with pytest.raises(ValueError, match="makes none"):
        SASRec(5, blocks=0).attention_weights([[1]])
