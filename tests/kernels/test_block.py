from functools import partial

import oracles
import pytest
import torch
import torch.nn.functional as F
from oracles import DEVICE, assert_accurate, compute_output_and_grads, make_seeded, randn

from seqrec.kernels import fused_mlp_qkv, fused_norm_qkv
from seqrec.kernels.common.dropout import apply_dropout, draw_dropout_seeds
from seqrec.kernels.common.weight_copies import use_weight_copies

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
parametrize_stage = pytest.mark.parametrize("stage", ["first", "middle", "last"])
parametrize_post_norm = pytest.mark.parametrize("post_norm", [False, True], ids=["pre-norm", "post-norm"])


def make_inputs(stage, row_count, dim, mlp_dim, dtype):
    """The activations, and then a weight and a bias for each layer. The MLP's inputs reach both tails of GELU."""

    def make_linear(in_features, out_features, scale=1.0):
        weight = randn(out_features, in_features, dtype=dtype, scale=scale * in_features**-0.5)
        return [weight, randn(out_features, dtype=dtype)]

    def make_norm():
        return [1 + randn(dim, dtype=dtype, scale=0.3), randn(dim, dtype=dtype, scale=0.3)]

    inputs = [randn(row_count, dim, dtype=dtype) + 1]
    if stage != "first":
        inputs += [randn(row_count, dim, dtype=dtype), *make_linear(dim, dim), *make_norm()]
        inputs += [*make_linear(dim, mlp_dim, 2.0), *make_linear(mlp_dim, dim)]
    inputs += make_norm()
    return inputs + ([] if stage == "last" else [x for _ in range(3) for x in make_linear(dim, dim)])


def split_inputs(stage, inputs):
    count = 1 if stage == "first" else 2
    return inputs[:count], list(zip(inputs[count::2], inputs[count + 1 :: 2], strict=True))


def join_outputs(outputs):
    return torch.cat([x.flatten(1).to(outputs[0].dtype) for x in outputs], 1)


def call_op(stage, *inputs, heads=2, **options):
    activations, layers = split_inputs(stage, inputs)
    if stage == "first":
        return fused_norm_qkv(*activations, layers[0], layers[1:], heads, **options)
    return fused_mlp_qkv(*activations, *layers[:5], layers[5:] or None, heads, **options)


def call_oracle(stage, *inputs, heads=2, rotary=None, dropout_p=0.0, eps=1e-5, post_norm=False):
    activations, layers = split_inputs(stage, inputs)
    row_count, dim = inputs[0].shape
    dropout_count = len(activations)
    torch.manual_seed(7)
    seeds = torch.randint(
        -(2**31), 2**31 - 1, (dropout_count, row_count + dim), dtype=torch.int32, device=DEVICE
    ).long()
    keep = ((seeds[:, :row_count, None] | 1) * seeds[:, None, row_count:] + 2**31) % 2**32 >= int(dropout_p * 2**32)

    def drop(x, index):
        return x * keep[index] / (1 - dropout_p)

    def normalize(x, layer):
        return F.layer_norm(x, [dim], *layer, eps)

    if stage == "first":
        (x,) = activations
        norm, *qkv = layers
        states = drop(normalize(x, norm), 0) if post_norm else drop(x, 0)
    else:
        attended, states = activations
        output, mlp_norm, expand, contract, norm, *qkv = layers
        x = states + drop(F.linear(attended, *output), 0)
        branch = drop(F.linear(F.gelu(F.linear(normalize(x, mlp_norm), *expand)), *contract), 1)
        states = normalize(normalize(x, mlp_norm) + branch, norm) if post_norm else x + branch
    normed = states if post_norm else normalize(states, norm)
    if not qkv:
        return (normed,)
    q, k, v = (F.linear(normed, *layer).unflatten(1, (heads, -1)) for layer in qkv)
    return states, *((q, k) if rotary is None else oracles.rotary(q, k, *rotary)), v


def make_functions(stage, row_count, dim, *, rotary=True, heads=2, **options):
    """The op and the oracle, each from the inputs to one matrix."""
    if rotary and stage != "last":
        angles = randn(row_count, dim // heads // 2, scale=3)
        options["rotary"] = angles.cos(), angles.sin()
    functions = (partial(function, stage, heads=heads, **options) for function in (call_op, call_oracle))
    return [make_seeded(lambda *inputs, function=function: join_outputs(function(*inputs))) for function in functions]


@parametrize_stage
@parametrize_post_norm
def test_block_matches_float64(stage, post_norm, dtype):
    functions = make_functions(stage, 150, 64, dropout_p=0.3, post_norm=post_norm)
    assert_accurate(*functions, make_inputs(stage, 150, 64, 176, dtype))


@pytest.mark.parametrize(
    "dim, heads, mlp_dim, rotary",
    [(16, 1, 16, True), (48, 4, 80, True), (128, 2, 512, True), (96, 3, 96, False), (48, 16, 48, True),
     (50, 2, 70, True), (144, 2, 32, False)],
)  # fmt: skip
def test_block_matches_float64_at_other_widths(dim, heads, mlp_dim, rotary, dtype):
    """The last three are composed of the layer ops."""
    functions = make_functions("middle", 70, dim, rotary=rotary, heads=heads, eps=0.1)
    assert_accurate(*functions, make_inputs("middle", 70, dim, mlp_dim, dtype))


@pytest.mark.parametrize("row_count", [0, 1, 700])
def test_block_takes_any_row_count_without_eps(row_count, backend):
    """700 rows are split for the matrices' gradients."""
    functions = make_functions("middle", row_count, 32, eps=0.0)
    assert_accurate(*functions, make_inputs("middle", row_count, 32, 48, torch.float16))


@parametrize_stage
def test_block_casts_float32_weights_under_autocast(stage, dtype):
    inputs = make_inputs(stage, 70, 32, 64, torch.float32)
    op, oracle = make_functions(stage, 70, 32, dropout_p=0.3)
    grad = randn(70, 32 if stage == "last" else 128)
    expected = compute_output_and_grads(oracle, [x.double() for x in inputs], grad)
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        actual = compute_output_and_grads(op, inputs, grad)
        states, *projections = call_op(stage, *inputs)
    assert {x.dtype for x in (*actual, states)} == {torch.float32} and all(x.dtype == dtype for x in projections)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert (actual_part - expected_part).norm() < max(2 * torch.finfo(dtype).eps, 1e-5) * expected_part.norm()


def test_block_takes_strided_inputs_and_no_biases(backend):
    attended, states, *parameters = make_inputs("middle", 40, 32, 64, torch.float16)
    matrices = [x.T.contiguous().T for x in (attended, states, *parameters[::2]) if x.dim() == 2]

    def omit_vectors(function):
        def call(attended, states, output, expand, contract, *qkv):
            weights = output, None, expand, contract, None, *qkv
            return function(attended, states, *(x for weight in weights for x in (weight, None)))

        return call

    assert_accurate(*map(omit_vectors, make_functions("middle", 40, 32)), matrices)


@pytest.mark.parametrize("trained", [[1], [0, 7], [4, 12, 17]], ids=str)
def test_block_computes_requested_gradients_alone(trained, backend):
    inputs = make_inputs("middle", 40, 32, 64, torch.float16)
    op, _ = make_functions("middle", 40, 32)
    expected = compute_output_and_grads(op, inputs)
    leaves = [inputs[index].requires_grad_() for index in trained]
    actual = torch.autograd.grad(op(*inputs).sum(), leaves)
    torch.testing.assert_close(list(actual), [expected[1 + index] for index in trained], rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(op(*inputs), expected[0])


@pytest.mark.parametrize("output", [0, 2], ids=["states", "k"])
def test_block_differentiates_one_output_alone(output, backend):
    def select(function):
        return lambda *x: function("middle", *x)[output] + 0 * sum(part.sum() for part in x[-8:])

    assert_accurate(select(call_op), select(call_oracle), make_inputs("middle", 40, 32, 64, torch.float16))


def test_block_nan_stays_within_its_row(backend):
    inputs = make_inputs("middle", 40, 32, 64, torch.float16)
    inputs[0][5, 3] = torch.nan
    has_nan = join_outputs(call_op("middle", *inputs)).isnan().any(1)
    assert has_nan.nonzero().flatten().tolist() == [5]


def test_block_compiles_to_one_graph(backend):
    inputs = make_inputs("middle", 40, 32, 64, torch.float16)

    def call(*inputs):
        return join_outputs(call_op("middle", *inputs))

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compute_output_and_grads(compiled, inputs), compute_output_and_grads(call, inputs))


def test_compiled_post_norm_dropout_keeps_the_eager_mask():
    """The seeds' product must wrap around in Inductor's C++ too."""
    x = randn(40, 32)
    seeds = draw_dropout_seeds((72,), DEVICE)
    torch.testing.assert_close(torch.compile(apply_dropout)(x, seeds, 0.3), apply_dropout(x, seeds, 0.3))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_weight_copy_is_read_until_weight_changes(backend):
    inputs = make_inputs("first", 20, 32, 0, torch.float32)
    weight, bias = inputs[-2:]
    with torch.autocast(DEVICE.type, torch.float16):
        expected = call_op("first", *inputs)[3]
        with use_weight_copies([(weight, torch.zeros_like(weight, dtype=torch.float16))]):
            assert torch.equal(call_op("first", *inputs)[3].flatten(1), bias.half().expand(20, 32))
            weight.mul_(1)
            assert torch.equal(call_op("first", *inputs)[3], expected)


@pytest.mark.parametrize(
    "index, shape, message",
    [(0, (9, 32), "attended must have shape"), (2, (32, 31), "weight of output"), (5, (31,), "bias of mlp_norm"),
     (8, (32, 63), "weight of contract"), (14, (64, 32), r"weight of qkv\[1\]"), (1, (2, 4, 32), "states must have")],
)  # fmt: skip
def test_block_rejects_wrong_shapes(index, shape, message):
    inputs = make_inputs("middle", 8, 32, 64, torch.float32)
    inputs[index] = randn(*shape)
    with pytest.raises(ValueError, match=message):
        call_op("middle", *inputs)


def test_block_rejects_wrong_options():
    inputs = make_inputs("first", 8, 32, 0, torch.float32)
    with pytest.raises(ValueError, match="heads must be a positive divisor of dim, 32, not 5"):
        call_op("first", *inputs, heads=5)
    with pytest.raises(ValueError, match=r"cos must have shape \[8, 8\]"):
        call_op("first", *inputs, rotary=(randn(8, 16), randn(8, 16)))
    with pytest.raises(TypeError, match=r"norm must be a pair \(weight, bias\), not LayerNorm"):
        fused_norm_qkv(inputs[0], torch.nn.LayerNorm(32), [inputs[3:5]] * 3, 2)
    with pytest.raises(TypeError, match=r"the bias of qkv\[2\] must have the dtype of x"):
        call_op("first", *inputs[:-1], inputs[-1].half())
    with pytest.raises(TypeError, match="qkv must be three pairs"):
        fused_norm_qkv(inputs[0], inputs[1:3], inputs[3:5], 2)
