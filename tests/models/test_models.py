from dataclasses import replace

import pytest
import torch
from naive_models import PaddedReference
from oracles import DEVICE, randint
from torch.testing import assert_close

from seqrec import SeqrecError
from seqrec.batching.batch import Batch
from seqrec.models import MODELS, BERT4Rec, CaDiRec, SASRec
from seqrec.models.diffusion import compute_cumulative_alphas

ITEM_COUNT = 41
parametrize_models = pytest.mark.parametrize("name", MODELS)


def build_model(name, **settings):
    model = MODELS[name](ITEM_COUNT, **{"dim": 16, "max_len": 512, "dropout": 0.0} | settings)
    # The initial weights are too small to expose an incorrect branch.
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(DEVICE)


def make_ragged_batch(lengths=(7, 1, 0, 37, 12), padding_count=9):
    lengths = torch.tensor(lengths, device=DEVICE)
    starts = torch.arange(len(lengths), device=DEVICE) * 520
    return Batch.gather(
        randint(ITEM_COUNT, 520 * len(lengths)), starts, lengths, int(lengths.sum()) + padding_count, with_next=True
    )


def compute_loss(model, task):
    return sum(term.weight * term.mean for term in model.losses(task).values())


def assert_matches_reference(model, batch):
    task = model.draw(batch)
    if model.settings.loss == "sampled_softmax":
        task = replace(task, log_q=torch.randn(ITEM_COUNT, device=DEVICE))
    reference = PaddedReference(model, batch)
    loss = compute_loss(model, task)
    expected = getattr(reference, f"compute_{model.name}_loss")(task)
    (loss + expected).backward()
    assert_close(loss.double(), expected, rtol=1e-5, atol=1e-6)
    grads = {name: p.grad.double() for name, p in model.named_parameters()}
    assert_close(grads, {name: w.grad for name, w in reference.weights.items()}, rtol=1e-3, atol=2e-5)


@parametrize_models
def test_model_loss_and_gradients_match_reference(name, backend):
    extra = {"mask_ratio": 0.3, "reverse_steps": 4, "temperature": 2.0, "blocks": 1} if name == "cadirec" else {}
    assert_matches_reference(build_model(name, **extra), make_ragged_batch())


@parametrize_models
def test_model_matches_reference_at_length_512(name):
    assert_matches_reference(build_model(name), make_ragged_batch((512, 3)))


@pytest.mark.parametrize(
    "settings",
    [
        {"block": "original", "positions": "learned", "loss": "bce", "dim": 50, "heads": 1, "ff_ratio": 1},
        {"block": "post_norm", "loss": "gbce", "negatives": 8},
        {"positions": "none", "loss": "sampled_softmax", "negatives": 8, "tied": False},
        {"residuals": False, "label_smoothing": 0.1, "dim": 14},
        {"blocks": 0, "loss": "bce", "shared_negatives": True, "negatives": 3},
    ],
    ids=str,
)
def test_sasrec_variants_match_reference(settings):
    assert_matches_reference(build_model("sasrec", **settings), make_ragged_batch())


@pytest.mark.parametrize("request_time", [False, True])
def test_hstu_time_bias_matches_reference(request_time, backend):
    batch = make_ragged_batch()
    seconds = (torch.rand(len(batch.items) + 1, device=DEVICE) * 16).exp().long().cumsum(0)
    batch = batch._replace(fields={"seconds": seconds[:-1], "next_seconds": seconds[1:]})
    assert_matches_reference(build_model("hstu", time_bias=True, request_time=request_time), batch)


def test_sasrec_state_ignores_later_items_and_other_histories(backend):
    model = build_model("sasrec")
    states = model.encode(model.batch([[5, 6], [1, 2, 3, 4], [7]]))
    changed = model.encode(model.batch([[9, 9], [1, 2, 30, 31], [9]]))
    assert torch.equal(states[2:4], changed[2:4])
    assert not torch.allclose(states[4], changed[4])


@parametrize_models
def test_user_vectors_ignore_other_histories_in_batch(name, backend):
    model = build_model(name).eval()
    history = [3, 1, 4, 1, 5]
    batched = model.user_vectors(model.batch([[2] * 30, [], history, [8]]))
    assert_close(batched[2:3], model.user_vectors(model.batch([history])))


def test_bert4rec_ignores_masked_items(backend):
    model = build_model("bert4rec")
    masked = torch.tensor([False, True, False], device=DEVICE)
    states = [model.encode(model.batch([history]), masked=masked) for history in ([1, 2, 3], [1, 9, 3], [1, 2, 9])]
    assert torch.equal(states[0], states[1])
    assert not torch.allclose(states[0][1], states[2][1])
    appended = model.encode(model.batch([[1, 3, 0]]), masked=masked.roll(1))
    assert_close(model.user_vectors(model.batch([[1, 3]])), appended[2:])


def test_bert4rec_masks_fraction_or_last_item():
    model = BERT4Rec(ITEM_COUNT, mask_ratio=0.2).to(DEVICE)
    batch = make_ragged_batch([20, 2] * 550)
    masks = model.draw(batch).masked
    assert not masks[~batch.real].any()
    long, short = masks[batch.real].view(550, 22).split([20, 2], 1)
    last_only = long.sum(1) == 1
    assert long[last_only, -1].all() and (long[~last_only].sum(1) == 4).all() and (short.sum(1) == 1).all()
    assert last_only.float().mean().item() == pytest.approx(1 / 11, abs=0.04)
    assert_close(long[~last_only].float().mean(0), torch.full((20,), 0.2, device=DEVICE), rtol=0, atol=0.07)
    assert not torch.equal(masks, model.draw(batch).masked)


def test_cadirec_views_replace_two_fixed_size_subsets():
    model = CaDiRec(5000, mask_ratio=0.25).eval()
    history = list(range(100, 140))
    changed = [
        {position for position in range(40) if view[position] != history[position]}
        for view in model.augmented_views(history)
    ]
    assert [len(positions) for positions in changed] == [10, 10]
    assert changed[0] != changed[1]


def test_noise_schedule_matches_expected_values():
    assert compute_cumulative_alphas(1000)[[0, 99, 499]].tolist() == pytest.approx(
        [0.976600, 0.690519, 0.295780], abs=1e-6
    )


def test_attention_weights_reproduce_attention_output():
    model = build_model("sasrec").eval()
    weights, short = model.attention_weights([[1, 2, 3, 4, 5], [7]])
    assert (weights.shape, short.shape) == ((2, 2, 5, 5), (2, 2, 1, 1))
    block = model.encoder.blocks[1]
    captured = {}
    block.attention.register_forward_hook(lambda _, inputs, out: captured.update(values=inputs[2]))
    block.output.register_forward_hook(lambda _, inputs, out: captured.update(attended=inputs[0].view(5, 2, 8)))
    model.encode(model.batch([[1, 2, 3, 4, 5]]))
    assert_close(torch.einsum("hqk,khd->qhd", weights[1], captured["values"]), captured["attended"])


def test_training_batch_pairs_newest_events_with_next_items():
    batch = SASRec(ITEM_COUNT, max_len=3).batch([[1, 2, 3, 4, 5], [9], [6, 7]], for_training=True)
    assert (batch.items.tolist(), batch.next_items.tolist()) == ([2, 3, 4, 6], [3, 4, 5, 7])
    assert (batch.offsets.tolist(), batch.ages.tolist()) == ([0, 3, 3, 4], [2, 1, 0, 0])


def test_model_rejects_invalid_arguments():
    with pytest.raises(SeqrecError, match="Did you mean dim"):
        SASRec(ITEM_COUNT, dims=8)
    with pytest.raises(ValueError, match="from 0 to 40; got 41"):
        SASRec(ITEM_COUNT).batch([[41]])
    with pytest.raises(ValueError, match="for_training"):
        SASRec(ITEM_COUNT)(SASRec(ITEM_COUNT).batch([[1, 2]]))
