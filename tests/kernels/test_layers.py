from functools import partial

import oracles
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import DEVICE, MATRICES, assert_accurate, compute_output_and_grads, make_seeded, randn
from torch.testing import assert_close

from seqrec.kernels import add_layer_norm, apply_rotary, fused_linear

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
ACTIVATIONS = ["none", "gelu", "relu", "silu"]


def stack_outputs(function, **options):
    return lambda *inputs: torch.stack(function(*inputs, **options))


def make_linear_inputs(rows, in_features, out_features, dtype=torch.float32, scale=1.0):
    weight = randn(out_features, in_features, dtype=dtype, scale=in_features**-0.5)
    return [randn(rows, in_features, dtype=dtype, scale=scale), weight, randn(out_features, dtype=dtype)]


def check_linear(inputs, *, grad=None, floor=0.0, **options):
    assert_accurate(
        partial(fused_linear, **options), partial(oracles.linear, **options), inputs, grad=grad, floor=floor
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("peak", [0.3, 6.0], ids=["flat", "peaked"])
def test_linear_matches_float64(activation, peak, dtype):
    check_linear(make_linear_inputs(70, 80, 144, dtype, peak), activation=activation)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (33, 50, 150), (20, 144, 160), (256, 130, 140)], ids=str)
def test_linear_matches_float64_at_other_widths(sizes, dtype):
    check_linear(make_linear_inputs(*sizes, dtype), activation="gelu")


@pytest.mark.parametrize("activation", ["none", "gelu"])
def test_linear_casts_weights_under_autocast(activation, dtype):
    """Float32 weights are cast as they are loaded."""
    x, weight, bias = make_linear_inputs(600, 144, 80)
    inputs = [x.to(dtype), weight, bias]
    grad = randn(600, 80, dtype=dtype)
    expected_results = compute_output_and_grads(
        partial(oracles.linear, activation=activation), [x.double() for x in inputs], grad
    )
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        actual_results = compute_output_and_grads(partial(fused_linear, activation=activation), inputs, grad)
    assert [x.dtype for x in actual_results] == [dtype, dtype, torch.float32, torch.float32]
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual - expected).norm() < max(torch.finfo(dtype).eps, 1e-6) * expected.norm()


def test_linear_sums_gradients_over_row_splits(dtype):
    check_linear(make_linear_inputs(1100, 16, 32, dtype))


@settings(max_examples=15)
@given(
    sizes=st.tuples(st.integers(0, 70), st.integers(1, 70), st.integers(1, 70)),
    layouts=st.tuples(*[st.sampled_from(sorted(MATRICES))] * 3),
    activation=st.sampled_from(ACTIVATIONS),
)
def test_linear_takes_any_shape_and_strides(backend, sizes, layouts, activation):
    torch.manual_seed(sum(sizes))
    rows, width, out = sizes
    x, weight, grad = (
        MATRICES[x](*shape) for x, shape in zip(layouts, [(rows, width), (out, width), (rows, out)], strict=True)
    )
    check_linear([x, weight, randn(out, 2)[:, 0]], grad=grad, floor=max(sizes), activation=activation)


def test_linear_takes_leading_axes_and_no_bias(backend):
    check_linear([randn(3, 5, 16), randn(32, 16)])
    check_linear([randn(16), randn(32, 16)])


def make_norm_inputs(rows, dim, dtype=torch.float32, mean=0.0):
    return [
        randn(rows, dim, dtype=dtype) + mean,
        *(randn(*shape, dtype=dtype) for shape in ((rows, dim), (dim,), (dim,))),
    ]


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("mean", [0.0, 30.0], ids=["centred", "far from 0"])
def test_add_layer_norm_matches_float64(dropout_p, mean, dtype):
    keep = oracles.compute_row_dropout_mask(7, 300, 50, dropout_p)
    oracle = stack_outputs(oracles.add_layer_norm, keep=keep, dropout_p=dropout_p)
    assert_accurate(
        make_seeded(stack_outputs(add_layer_norm, dropout_p=dropout_p)), oracle, make_norm_inputs(300, 50, dtype, mean)
    )


@pytest.mark.parametrize("rows, dim", [(0, 8), (3, 1), (9, 512), (3, 5000)])
def test_add_layer_norm_matches_float64_at_other_sizes(rows, dim, backend):
    # A single column is its own mean, which leaves rounding times eps ** -0.5.
    floor = 1e3 if dim == 1 else 0
    assert_accurate(
        stack_outputs(add_layer_norm), stack_outputs(oracles.add_layer_norm), make_norm_inputs(rows, dim), floor=floor
    )


@pytest.mark.parametrize("output", [0, 1], ids=["total", "normed"])
def test_add_layer_norm_differentiates_one_output(output, backend):
    def select_output(function):
        # The oracle's total does not depend on the weight or the bias.
        return lambda x, residual, weight, bias: function(x, residual, weight, bias)[output] + 0 * (weight + bias)

    assert_accurate(select_output(add_layer_norm), select_output(oracles.add_layer_norm), make_norm_inputs(20, 16))


@pytest.mark.parametrize("layout", MATRICES)
def test_add_layer_norm_takes_no_residual_or_parameters(layout, backend):
    op, oracle = (stack_outputs(f, residual=None, eps=0.1) for f in (add_layer_norm, oracles.add_layer_norm))
    assert_accurate(op, oracle, [MATRICES[layout](12, 16).unflatten(0, (3, 4))])


def test_residual_stays_float32_under_autocast(dtype):
    x, residual, weight, bias = make_norm_inputs(20, 16)
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        total, normed = add_layer_norm(x.to(dtype), residual, weight, bias, downcast=True)
        assert add_layer_norm(x.to(dtype), None)[1].dtype == torch.float32
    expected = oracles.add_layer_norm(x.to(dtype), residual, weight, bias)
    assert_close((total, normed), (expected[0], expected[1].to(dtype)))


def make_rotation(tokens, head_dim):
    angles = randn(tokens, head_dim // 2, scale=3)
    return {"cos": angles.cos(), "sin": angles.sin()}


@pytest.mark.parametrize("head_dim", [1, 7, 50, 64])
def test_rotary_matches_float64(head_dim, dtype):
    q, k, _ = randn(45, 3, 2, head_dim, dtype=dtype).unbind(1)
    options = make_rotation(45, head_dim)
    assert_accurate(stack_outputs(apply_rotary, **options), stack_outputs(oracles.rotary, **options), [q, k])


def test_rotary_takes_any_strides_and_zero_tokens(backend):
    options = {name: x.T.contiguous().T for name, x in make_rotation(9, 8).items()}
    inputs = [randn(8, 2, 9).permute(2, 1, 0), randn(9, 1, 8).expand(9, 2, 8)]
    assert_accurate(stack_outputs(apply_rotary, **options), stack_outputs(oracles.rotary, **options), inputs)
    assert apply_rotary(randn(0, 2, 8), randn(0, 2, 8), **make_rotation(0, 8))[0].shape == (0, 2, 8)


@pytest.mark.parametrize(
    "op_name, input_index",
    [(op_name, index) for op_name, count in (("linear", 3), ("norm", 4), ("rotary", 2)) for index in range(count)],
)
def test_layer_computes_one_gradient(op_name, input_index, backend):
    function, inputs = {
        "linear": (partial(fused_linear, activation="gelu"), make_linear_inputs(20, 16, 32)),
        "norm": (make_seeded(stack_outputs(add_layer_norm, dropout_p=0.2)), make_norm_inputs(20, 16)),
        "rotary": (stack_outputs(apply_rotary, **make_rotation(20, 16)), [randn(20, 2, 16), randn(20, 2, 16)]),
    }[op_name]
    expected = compute_output_and_grads(function, inputs)[1 + input_index]
    inputs[input_index].requires_grad_()
    out = function(*inputs)
    out.backward(torch.ones_like(out))
    assert_close(inputs[input_index].grad, expected)
