import pytest
import torch
from oracles import DEVICE
from test_models import build_model, make_ragged_batch
from torch import nn

from seqrec.models import encoder
from seqrec.models.fused_blocks import can_fuse_blocks


def compute_states_and_grads(model, batch, rows):
    torch.manual_seed(1)
    with torch.autocast(DEVICE.type, torch.float16):
        states = model.encode(batch, rows)
    weights = torch.linspace(-1, 1, states.numel(), device=DEVICE).view_as(states).sin()
    return states, *torch.autograd.grad((states * weights).sum(), list(model.parameters()))


@pytest.mark.parametrize("block", ["pre_norm", "post_norm"])
@pytest.mark.parametrize("last_tokens_only", [False, True])
def test_fused_blocks_match_block_forward(block, last_tokens_only, backend, monkeypatch):
    model = build_model("sasrec", block=block, dim=32)
    batch = make_ragged_batch()
    rows = batch.last_tokens if last_tokens_only else None
    assert can_fuse_blocks(model.encoder.blocks, model.encoder.norm)
    actual = compute_states_and_grads(model, batch, rows)
    monkeypatch.setattr(encoder, "can_fuse_blocks", lambda *_: False)
    for actual_part, expected_part in zip(actual, compute_states_and_grads(model, batch, rows), strict=True):
        assert (actual_part - expected_part).norm() < 0.01 * expected_part.norm() + 0.01


def test_encoder_calls_hooked_layer():
    model = build_model("sasrec")
    calls = []
    model.encoder.blocks[1].expand.register_forward_hook(lambda *_: calls.append(1))
    model.encode(make_ragged_batch())
    assert calls == [1]


def test_encoder_calls_replaced_layer():
    model = build_model("sasrec")
    batch = make_ragged_batch()
    block = model.encoder.blocks[0]
    before = model.encode(batch)
    block.output = nn.Sequential(block.output, nn.Tanh())
    assert not torch.allclose(model.encode(batch), before, atol=1e-3)


def test_token_bounds_are_invalidated_by_new_offsets(backend):
    batch = make_ragged_batch()
    assert (batch.token_bounds is not None) == (backend == "triton")
    assert batch._replace(offsets=batch.offsets[[0, -1]]).token_bounds is None
