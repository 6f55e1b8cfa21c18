import pytest
import torch
from oracles import DEVICE, needs_gpu
from test_backend import run_python

from seqrec import kernels as K


def make_floats(*shape):
    return torch.zeros(shape, device=DEVICE)


def make_ids(*values):
    return torch.tensor(values, device=DEVICE)


Q = make_floats(2, 2, 5, 8)
PACKED = make_floats(5, 2, 8)
HIDDEN = make_floats(3, 8)
TABLE = make_floats(7, 8)
TARGETS = make_ids(0, 1, 6)
NEGATIVES = make_ids([1, 2])

INVALID_ARGUMENTS = {
    "q must have shape": lambda: K.flash_causal_attn(PACKED, PACKED, PACKED),
    "k must have shape": lambda: K.flash_causal_attn(Q, Q[..., :3], Q),
    "heads that divide": lambda: K.flash_causal_attn(make_floats(2, 3, 5, 8), Q, Q),
    "q cannot be longer than k": lambda: K.flash_causal_attn(Q, Q[:, :, :3], Q[:, :, :3]),
    "window must be": lambda: K.flash_causal_attn(Q, Q, Q, window=0),
    "weights must be": lambda: K.flash_causal_attn(Q, Q, Q, weights="relu"),
    "scale must be a number or": lambda: K.flash_causal_attn(Q, Q, Q, scale=make_floats(2)),
    "bias must broadcast": lambda: K.flash_causal_attn(Q, Q, Q, bias=make_floats(3, 5, 5)),
    "bias must have dtype": lambda: K.flash_causal_attn(Q, Q, Q, bias=make_floats(5, 5) > 0),
    "needs a padded call": lambda: K.flash_packed_attn(
        PACKED, PACKED, PACKED, make_ids(0, 5), causal=True, bias=make_floats(5, 5)
    ),
    r"2r \+ 1 entries": lambda: K.flash_causal_attn(Q, Q, Q, bias=K.RelativeBias(make_floats(1, 4))),
    "by_gap must have shape": lambda: K.flash_causal_attn(Q, Q, Q, bias=K.RelativeBias(by_gap=make_floats(3, 4))),
    "need each other": lambda: K.flash_causal_attn(Q, Q, Q, bias=K.RelativeBias(by_gap=make_floats(1, 4))),
    "query_times must have dtype": lambda: K.flash_causal_attn(
        Q, Q, Q, bias=K.RelativeBias(None, make_floats(1, 4), make_floats(2, 5))
    ),
    "v must have the dtype of q": lambda: K.flash_causal_attn(Q, Q, Q.half()),
    "q must have dtype": lambda: K.flash_causal_attn(Q.long(), Q, Q),
    "v must be on device": lambda: K.flash_causal_attn(Q, Q, Q.to("meta")),
    "k must be a tensor": lambda: K.flash_causal_attn(Q, None, Q),
    "key_padding_mask must have dtype": lambda: K.flash_causal_attn(Q, Q, Q, key_padding_mask=make_floats(2, 5)),
    "key_padding_mask must have shape": lambda: K.flash_causal_attn(Q, Q, Q, key_padding_mask=make_floats(5, 2) > 0),
    "dropout_p .* not 1": lambda: K.flash_bidirectional_attn(Q, Q, Q, dropout_p=1.0),
    "dropout_p .* not -0.1": lambda: K.flash_bidirectional_attn(Q, Q, Q, dropout_p=-0.1),
    "head_dim must be from 1 to 256": lambda: K.flash_causal_attn(*[make_floats(1, 1, 1, 257)] * 3),
    "tokens x heads": lambda: K.flash_causal_attn(*[make_floats().expand(2**20, 2, 2**10, 8)] * 3),
    "offsets must have dtype": lambda: K.flash_packed_attn(PACKED, PACKED, PACKED, make_floats(2), causal=True),
    "offsets must have shape": lambda: K.flash_packed_attn(PACKED, PACKED, PACKED, NEGATIVES, causal=True),
    "table .items, dim": lambda: K.chunked_cross_entropy(HIDDEN, TABLE.T, TARGETS),
    "table must have the dtype": lambda: K.chunked_cross_entropy(HIDDEN, TABLE.half(), TARGETS),
    "dim of hidden and table": lambda: K.chunked_cross_entropy(make_floats(3, 8193), make_floats(7, 8193), TARGETS),
    "number of items": lambda: K.chunked_cross_entropy(HIDDEN, TABLE[:0], TARGETS),
    "targets must have shape": lambda: K.chunked_cross_entropy(HIDDEN, TABLE, TARGETS[:2]),
    "targets must have dtype": lambda: K.chunked_cross_entropy(HIDDEN, TABLE, TARGETS.float()),
    "bias must have shape": lambda: K.chunked_cross_entropy(HIDDEN, TABLE, TARGETS, bias=make_floats(8)),
    "label_smoothing must": lambda: K.chunked_cross_entropy(HIDDEN, TABLE, TARGETS, label_smoothing=2),
    "exclude_bits must have shape": lambda: K.chunked_cross_entropy(HIDDEN, TABLE, TARGETS, exclude_bits=TARGETS.int()),
    "reduction must": lambda: K.chunked_cross_entropy(HIDDEN, TABLE, TARGETS, reduction="avg"),
    "negatives must have the shape": lambda: K.sampled_bce(HIDDEN, TABLE, TARGETS, TARGETS),
    r"not \[2, 1\]": lambda: K.sampled_bce(HIDDEN, TABLE, TARGETS, NEGATIVES.T),
    "positive_weight": lambda: K.sampled_bce(HIDDEN, TABLE, TARGETS, NEGATIVES, positive_weight=-1),
    "one element": lambda: K.sampled_bce(HIDDEN, TABLE, TARGETS, NEGATIVES, positive_weight=make_floats(2)),
    "label_smoothing gets no": lambda: K.chunked_cross_entropy(
        HIDDEN, TABLE, TARGETS, label_smoothing=make_floats().requires_grad_()
    ),
    "temperature must be a positive .* not 0": lambda: K.chunked_cross_entropy(HIDDEN, TABLE, TARGETS, temperature=0),
    "temperature .* not None": lambda: K.sampled_bce(HIDDEN, TABLE, TARGETS, NEGATIVES, temperature=None),
    r"temperature .* \[2\]": lambda: K.sampled_softmax(HIDDEN, TABLE, TARGETS, NEGATIVES, temperature=make_floats(2)),
    "temperature must be on device": lambda: K.chunked_cross_entropy(
        HIDDEN, TABLE, TARGETS, temperature=make_floats().to("meta")
    ),
    "log_q must have shape": lambda: K.sampled_softmax(HIDDEN, TABLE, TARGETS, NEGATIVES, log_q=make_floats(2)),
    "log_q gets no": lambda: K.sampled_softmax(
        HIDDEN, TABLE, TARGETS, NEGATIVES, log_q=make_floats(7).requires_grad_()
    ),
    "k must be from 1": lambda: K.top_k_items(HIDDEN, TABLE, 0),
    "boost must be a pair": lambda: K.top_k_items(HIDDEN, TABLE, 1, boost=HIDDEN),
    "allow must have dtype": lambda: K.top_k_items(HIDDEN, TABLE, 1, allow=TARGETS),
    "exclude must have shape": lambda: K.target_ranks(HIDDEN, TABLE, TARGETS, exclude=NEGATIVES),
    "hidden must have shape .users": lambda: K.target_ranks(HIDDEN[None], TABLE, TARGETS),
    "weight .out_features, in_features": lambda: K.fused_linear(HIDDEN, TABLE.T),
    "weight must have the dtype of x": lambda: K.fused_linear(HIDDEN, TABLE.half()),
    r"bias must have shape \[7\], not \[3\]": lambda: K.fused_linear(HIDDEN, TABLE, make_floats(3)),
    "activation must be one of": lambda: K.fused_linear(HIDDEN, TABLE, activation="tanh"),
    "in_features must be from 1": lambda: K.fused_linear(make_floats(3, 0), make_floats(7, 0)),
    "residual must have shape": lambda: K.add_layer_norm(HIDDEN, TABLE),
    "weight must have shape": lambda: K.add_layer_norm(HIDDEN, None, make_floats(7)),
    "dropout_p .* not 2": lambda: K.add_layer_norm(HIDDEN, None, dropout_p=2),
    "eps must be": lambda: K.add_layer_norm(HIDDEN, None, eps=-1),
    "the dim of x must be from 1 to 8192": lambda: K.add_layer_norm(make_floats(1, 8193), None),
    "cos must have shape": lambda: K.apply_rotary(PACKED, PACKED, make_floats(5, 8), make_floats(5, 4)),
    "sin gets no gradient": lambda: K.apply_rotary(
        PACKED, PACKED, make_floats(5, 4), make_floats(5, 4).requires_grad_()
    ),
    "backend must be one of": lambda: K.use_backend("cuda").__enter__(),
}

INVALID_VALUES = [
    ("offsets", lambda: K.flash_packed_attn(PACKED, PACKED, PACKED, make_ids(0, 4, 2), causal=True)),
    ("offsets", lambda: K.flash_packed_attn(PACKED, PACKED, PACKED, make_ids(1, 4), causal=True)),
    ("offsets", lambda: K.flash_packed_attn(PACKED, PACKED, PACKED, make_ids(0, 6), causal=True)),
    ("offsets", lambda: K.flash_packed_attn(PACKED, PACKED, PACKED, make_ids(*[0] * 1500, 3, 2), causal=True)),
    ("targets", lambda: K.chunked_cross_entropy(HIDDEN, TABLE, make_ids(0, 7, 1))),
    ("targets", lambda: K.sampled_bce(HIDDEN, TABLE, make_ids(0, -1, 1), NEGATIVES)),
    ("negatives", lambda: K.sampled_softmax(HIDDEN, TABLE, TARGETS, make_ids([2**40]))),
    ("negatives", lambda: K.sampled_bce(HIDDEN, TABLE, TARGETS, make_ids([0], [-1], [0]))),
    (
        "negatives",
        lambda: K.sampled_bce(HIDDEN, TABLE.clone().requires_grad_(), TARGETS, make_ids([7]), sparse_grad=True),
    ),
    ("targets", lambda: K.target_ranks(HIDDEN, TABLE, make_ids(0, -100, 1))),
    ("boost", lambda: K.top_k_items(HIDDEN, TABLE, 1, boost=(make_ids([0], [-2], [0]), HIDDEN[:, :1]))),
    ("exclude", lambda: K.top_k_items(HIDDEN, TABLE, 1, exclude=make_ids([0], [-2], [0]))),
]


@pytest.mark.parametrize("message", INVALID_ARGUMENTS)
def test_op_rejects_invalid_arguments(message, backend):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_ARGUMENTS[message]()


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU fails asynchronously, and its context cannot recover")
@pytest.mark.parametrize("name, call", INVALID_VALUES)
def test_invalid_values_raise_on_cpu(name, call, backend):
    with pytest.raises(ValueError, match=name):
        call()


@needs_gpu
def test_invalid_id_triggers_device_assertion():
    result = run_python("x = torch.ones(2, 8).cuda(); chunked_cross_entropy(x, x, torch.tensor([0, 2]).cuda()).item()")
    assert result.returncode != 0
    assert "out of range" in result.stdout + result.stderr
