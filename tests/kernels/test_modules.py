import oracles
import pytest
import torch
from oracles import DEVICE, randint, randn
from torch.testing import assert_close

from seqrec import kernels


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_self_attention_module_matches_multihead_attention(causal, bias, backend):
    native = torch.nn.MultiheadAttention(24, 3, 0.5, bias, batch_first=True).to(DEVICE).eval()
    for parameter in native.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    implementation = kernels.FlashSelfAttention(24, 3, 0.5, bias, causal=causal).to(DEVICE).eval()
    implementation.load_state_dict(native.state_dict())
    x = randn(3, 9, 24)
    padding = torch.arange(9, device=DEVICE) >= torch.tensor([[9], [1], [4]], device=DEVICE)
    causal_mask = torch.ones(9, 9, dtype=torch.bool, device=DEVICE).triu(1) if causal else None
    expected = native(x, x, x, key_padding_mask=padding, attn_mask=causal_mask)[0][~padding]
    assert_close(implementation(x, padding)[~padding], expected)
    tokens, offsets = kernels.pack(x, padding)
    assert_close(implementation(tokens, offsets=offsets), expected)
    assert not torch.allclose(implementation.train()(x, padding)[~padding], expected)


def test_loss_modules_pass_their_options():
    args = (randn(9, 8), randn(5, 8), randint(5, 9))
    negatives = randint(5, 9, 2)
    per_item = randn(5)
    options = {"ignore_index": 0, "reduction": "none"}
    assert_close(
        kernels.ChunkedCrossEntropyLoss(label_smoothing=0.2, **options)(*args, per_item),
        oracles.cross_entropy(*args, bias=per_item, label_smoothing=0.2, **options),
    )
    assert_close(
        kernels.SampledBCELoss(positive_weight=0.4, **options)(*args, negatives),
        oracles.sampled_bce(*args, negatives, positive_weight=0.4, **options),
    )
    assert_close(
        kernels.SampledSoftmaxLoss(**options)(*args, negatives, per_item),
        oracles.sampled_softmax(*args, negatives, log_q=per_item, **options),
    )


@pytest.mark.parametrize(
    "module_class, oracle",
    [
        (kernels.ChunkedCrossEntropyLoss, oracles.cross_entropy),
        (kernels.SampledBCELoss, oracles.sampled_bce),
        (kernels.SampledSoftmaxLoss, oracles.sampled_softmax),
    ],
)
def test_loss_module_learns_temperature(module_class, oracle):
    args = [randn(9, 8), randn(5, 8), randint(5, 9)]
    if oracle is not oracles.cross_entropy:
        args.append(randint(5, 9, 2))
    module = module_class(normalize=True, temperature=torch.nn.Parameter(torch.tensor(0.5))).to(DEVICE)
    assert list(module.state_dict()) == ["temperature"]
    (temperature,) = module.parameters()
    actual = module(*args)
    expected = oracle(*args, normalize=True, temperature=temperature)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, temperature), torch.autograd.grad(expected, temperature))
    for constant in (0.5, torch.tensor(0.5)):
        module = module_class(normalize=True, temperature=constant).to(DEVICE)
        assert not module.state_dict()
        assert_close(module(*args), expected)


def test_pack_and_unpack_round_trip():
    padded = torch.tensor([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
    padding = torch.tensor([[1, 0, 0], [1, 1, 1], [0, 1, 0]]) > 0
    tokens, offsets = kernels.pack(padded, padding)
    assert (tokens.tolist(), offsets.tolist()) == ([2, 3, 7, 9], [0, 2, 2, 4])
    assert kernels.unpack(tokens, padding).tolist() == [[0, 2, 3], [0, 0, 0], [7, 0, 9]]
    with pytest.raises(ValueError, match="room for 4"):
        kernels.unpack(tokens[:1], padding)
