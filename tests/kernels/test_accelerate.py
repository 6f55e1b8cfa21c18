import copy
import io
import logging
import pickle
from functools import partial
from unittest.mock import patch

import pytest
import torch
from oracles import DEVICE, compute_output_and_grads, make_seeded, randn
from test_in_pytorch import OpRecorder
from torch import nn
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from seqrec.kernels import accelerate

PADDING = torch.arange(9, device=DEVICE) >= torch.tensor([[9], [4], [1]], device=DEVICE)
CAUSAL_MASK = torch.ones(9, 9, dtype=torch.bool, device=DEVICE).triu(1)


def assert_matches_native(native, call, *inputs):
    """`call(model, *inputs)` and all gradients match the native model's in float64, and the ops are called."""
    for parameter in native.to(DEVICE).parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    accelerated = accelerate(copy.deepcopy(native))
    results = []
    assert_close(accelerated.state_dict(), native.state_dict(), rtol=0, atol=0)
    for model, dtype in ((native.double(), torch.float64), (accelerated, torch.float32)):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        with OpRecorder() as recorder:
            out = call(model, *leaves)
        results.append(
            [x.float() for x in (out, *torch.autograd.grad(out.sin().sum(), [*leaves, *model.parameters()]))]
        )
    assert recorder.calls
    assert_close(*results, rtol=1e-4, atol=1e-4)


def to_float_mask(mask, like):
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


MASKS = {
    "none": lambda x: {},
    "padding": lambda x: {"key_padding_mask": PADDING},
    "float padding": lambda x: {"key_padding_mask": to_float_mask(PADDING, x) + torch.arange(9, device=DEVICE) / 4},
    "causal mask": lambda x: {"attn_mask": CAUSAL_MASK},
    "causal hint": lambda x: {"attn_mask": CAUSAL_MASK, "is_causal": True, "key_padding_mask": PADDING},
    "per-head mask": lambda x: {"attn_mask": torch.arange(486, device=DEVICE).view(6, 9, 9).to(x.dtype).cos()},
}


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("batch_first", [True, False])
def test_accelerate_matches_self_attention(masks, batch_first, backend):
    def call(layer, x):
        x = x if batch_first else x.transpose(0, 1)
        out, _ = layer(x, x, x, **MASKS[masks](x))
        return out

    assert_matches_native(nn.MultiheadAttention(16, 2, batch_first=batch_first), call, randn(3, 9, 16))


@pytest.mark.parametrize("length", [9, 4, 12])
def test_accelerate_keeps_queries_at_padded_key_positions(length, backend):
    layer = nn.MultiheadAttention(16, 2, kdim=5, vdim=7, bias=False, batch_first=True)
    inputs = randn(3, length, 16), randn(3, 9, 5), randn(3, 9, 7)
    assert_matches_native(layer, lambda layer, *x: layer(*x, key_padding_mask=PADDING)[0], *inputs)


def test_accelerate_handles_unbatched_input_and_learned_mask(backend):
    def call(layer, x, mask):
        return layer(2 * x, x, x, key_padding_mask=to_float_mask(PADDING[1], x), attn_mask=mask)[0]

    assert_matches_native(nn.MultiheadAttention(16, 2), call, randn(9, 16), randn(9, 9))


@pytest.mark.parametrize("reentrant", [True, False])
def test_accelerate_repeats_dropout_under_checkpointing(reentrant, backend):
    """A reentrant checkpoint detaches each argument, so `query is key` holds only in the first forward pass."""
    layer = accelerate(nn.MultiheadAttention(16, 2, dropout=0.3, batch_first=True)).to(DEVICE)

    def attend(*inputs):
        return layer(*inputs)[0]

    x = randn(3, 9, 16).requires_grad_()
    expected = compute_output_and_grads(make_seeded(lambda x: attend(x, x, x, PADDING)), [x])
    out = make_seeded(partial(checkpoint, use_reentrant=reentrant))(attend, x, x, x, PADDING)
    out.sum().backward()
    assert_close((out, x.grad), expected)


def test_accelerate_matches_transformer(backend):
    def call(model, source, target):
        return model(
            source, target, tgt_mask=CAUSAL_MASK, src_key_padding_mask=PADDING, memory_key_padding_mask=PADDING
        )

    assert_matches_native(
        nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True), call, randn(3, 9, 16), randn(3, 9, 16)
    )


@torch.no_grad()
def test_accelerate_disables_encoder_fast_path(backend):
    native = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).to(DEVICE).eval()
    accelerated = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(native))))
    x = randn(3, 9, 16)
    calls = []
    for layer in accelerated.layers:
        layer.self_attn.forward = lambda *x, original=layer.self_attn.forward, **options: (
            calls.append(1) or original(*x, **options)
        )
    assert_close(
        *(model(x, src_key_padding_mask=PADDING)[~PADDING] for model in (accelerated, native)), rtol=1e-4, atol=1e-5
    )
    assert len(calls) == 2


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("is_subclass", [False, True])
def test_accelerate_fuses_only_unmasked_encoder_calls(norm_first, is_subclass):
    layer_class = type("CustomLayer", (nn.TransformerEncoderLayer,), {}) if is_subclass else nn.TransformerEncoderLayer
    native = layer_class(16, 2, 32, 0.0, batch_first=True, norm_first=norm_first)
    accelerated = accelerate(accelerate(copy.deepcopy(native))).eval()
    x = torch.randn(3, 9, 16)
    left_padding = torch.arange(9) < torch.tensor([[0], [3], [8]])
    for masks in ((), (torch.randn(9, 9),), (torch.ones(9, 9, dtype=torch.bool).triu(1), left_padding)):
        with torch.no_grad(), patch.object(accelerated, "_sa_block", wraps=accelerated._sa_block) as attention_block:
            # In training mode, the native layer is never fused.
            assert_close(accelerated(x, *masks), native(x, *masks))
        assert attention_block.called == (is_subclass or bool(masks))


def test_fx_records_accelerated_encoder_layer_as_one_node():
    model = accelerate(nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32))).eval()
    traced = torch.fx.symbolic_trace(model)
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]
    x = torch.randn(9, 3, 16)
    assert_close(traced(x), model(x))


def test_accelerate_applies_dropout_in_training_only(backend):
    layer = accelerate(nn.MultiheadAttention(16, 2, dropout=0.5)).to(DEVICE)
    x = randn(9, 3, 16)
    assert not torch.equal(layer(x, x, x)[0], layer(x, x, x)[0])
    assert torch.equal(layer.eval()(x, x, x)[0], layer(x, x, x)[0])


@pytest.mark.parametrize(
    "read",
    [lambda w: w.shape, lambda w: w[0], lambda w: 2 * w, lambda w: torch.stack([w]), lambda w: randn(1) * w, list],
)
def test_accelerate_raises_when_weights_are_read(read):
    layer = accelerate(nn.MultiheadAttention(16, 2)).to(DEVICE)
    x = randn(9, 3, 16)
    with pytest.raises(RuntimeError, match="weights do not exist"):
        read(layer(x, x, x)[1])
    assert layer(x, x, x, need_weights=False)[1] is None
    assert nn.MultiheadAttention.forward(layer, x, x, x)[1].shape == (3, 9, 9)


def test_accelerate_skips_unsupported_layers():
    class CustomAttention(nn.MultiheadAttention):
        pass

    layers = [
        CustomAttention(8, 2),
        nn.MultiheadAttention(8, 2, add_bias_kv=True),
        nn.MultiheadAttention(8, 2, add_zero_attn=True),
    ]
    layer_types = list(map(type, layers))
    with pytest.warns(UserWarning, match=r"converted nothing in ModuleList. Skipped: 0 \(it is a subclass"):
        assert list(map(type, accelerate(nn.ModuleList(layers)))) == layer_types


def test_accelerate_warns_without_attention_layers():
    with pytest.warns(UserWarning, match="converted nothing in Linear. It has no nn.MultiheadAttention"):
        accelerate(nn.Linear(2, 2))


@pytest.mark.filterwarnings("error")
def test_accelerate_logs_converted_and_skipped_layers(caplog):
    model = nn.ModuleDict({"narrow": nn.MultiheadAttention(8, 2), "wide": nn.MultiheadAttention(257, 1)})
    with caplog.at_level(logging.INFO, "seqrec.kernels"):
        accelerate(accelerate(model))
    assert caplog.messages == ["accelerate converted: narrow. Skipped: wide (head_dim 257 is above 256)."] * 2


@pytest.mark.parametrize("masks", MASKS)
def test_accelerate_matches_native_on_auto_backend(masks):
    """Without dropout, a CPU runs SDPA."""
    native = nn.MultiheadAttention(16, 2, batch_first=True).to(DEVICE)
    x = randn(3, 9, 16, scale=3)
    layers = (accelerate(copy.deepcopy(native)), native)
    actual, expected = (layer(2 * x, x, x, need_weights=False, **MASKS[masks](x))[0] for layer in layers)
    assert_close(actual, expected)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU always runs the ops")
@pytest.mark.parametrize("dropout, length, uses_ops", [(0.2, 200, True), (0.0, 200, False), (0.2, 20, False)])
def test_accelerate_runs_ops_on_cpu_only_where_faster(dropout, length, uses_ops):
    x = randn(length, 4, 16)
    with OpRecorder() as recorder:
        accelerate(nn.MultiheadAttention(16, 2, dropout))(x, x, x)
    assert bool(recorder.calls) == uses_ops


class CausalModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x, padding, mask):
        return self.attention(2 * x, x, x, key_padding_mask=padding, attn_mask=mask)[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("exporter", ["export", "trace", "fx"])
def test_accelerated_model_exports(exporter, backend):
    model = accelerate(CausalModel()).to(DEVICE).eval()
    inputs = (randn(3, 9, 16), PADDING, CAUSAL_MASK)
    if exporter == "export":
        exported = torch.export.export(model, inputs).module()
    elif exporter == "trace":
        exported = torch.jit.trace(model, inputs)
        torch.jit.save(exported, io.BytesIO())
    else:
        exported = torch.fx.symbolic_trace(model)
    # Left padding leaves some queries without a key.
    inputs = (randn(3, 9, 16), PADDING.flip(1), CAUSAL_MASK)
    with OpRecorder() as recorder:
        actual = exported(*inputs)
    assert bool(recorder.calls) == (exporter == "fx")
    assert_close(actual, model(*inputs))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_accelerated_model_names_alternatives_to_script():
    with pytest.raises(RuntimeError, match="load the state_dict into a model that has not been accelerated"):
        torch.jit.script(accelerate(CausalModel()))


def test_accelerate_compiles_with_fullgraph(backend):
    torch.compiler.reset()
    layer = accelerate(nn.MultiheadAttention(16, 2, batch_first=True)).to(DEVICE)
    x = randn(3, 9, 16)

    def call(x):
        out, _ = layer(x, x, x, key_padding_mask=PADDING, attn_mask=CAUSAL_MASK)
        return out

    compiler = AotEagerAndRecordGraphs()
    assert_close(torch.compile(call, fullgraph=True, backend=compiler)(x), call(x))
    assert "seqrec.attention" in compiler.graphs[0].code
