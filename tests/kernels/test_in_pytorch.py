"""The ops with autograd, autocast, checkpointing, `torch.compile` and CUDA graphs."""

from functools import partial
from typing import NamedTuple

import attention_oracles
import oracles
import pytest
import torch
from oracles import DEVICE, compute_output_and_grads, needs_gpu, randint, randn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from seqrec import kernels
from seqrec.inference.standard_ops import StandardOps
from seqrec.kernels import use_backend
from seqrec.kernels.attention.ops import attend_with_masks


class OpCase(NamedTuple):
    op: object
    oracle: object
    float_inputs: list
    other_inputs: list

    def call(self, *float_inputs):
        return self.op(*float_inputs, *self.other_inputs)

    def compute_expected(self, grad=None):
        return compute_output_and_grads(
            lambda *x: self.oracle(*x, *self.other_inputs), [x.double() for x in self.float_inputs], grad
        )


def attend_with_relative_bias(attend, q, k, v, by_distance, by_gap, padding, times):
    bias = kernels.RelativeBias(by_distance, by_gap, times[:, 3:], times)
    if attend is kernels.flash_causal_attn:
        return attend(q, k, v, bias=bias, window=7, key_padding_mask=padding, query_padding_mask=padding[:, 3:])
    return attend(q, k, v, bias=bias, window=7, padding=padding)


def attend_with_cache(attend, q, k, v, offsets, key_offsets, candidate_counts):
    return attend(q, k, v, offsets, key_offsets=key_offsets, candidate_counts=candidate_counts, causal=True)


def compute_cosine_loss(loss, hidden, table, temperature, targets, negatives):
    return loss(hidden, table, targets, negatives, normalize=True, temperature=temperature)


def make_case(name, size=19):
    qkv = [randn(2, 2, size, 8) for _ in range(3)]
    scoring = [randn(size, 8), randn(23, 8)]
    targets = randint(23, size).index_fill(0, randint(size, 2), -100)
    return {
        "padded": OpCase(
            lambda q, k, v, mask: kernels.flash_causal_attn(q, k, v, key_padding_mask=mask),
            lambda q, k, v, mask: oracles.attention(q, k, v, causal=True, padding=mask),
            qkv,
            [randint(4, 2, size) == 0],
        ),
        "packed": OpCase(
            partial(kernels.flash_packed_attn, causal=False),
            partial(oracles.packed_attention, causal=False),
            [x[0].transpose(0, 1).contiguous() for x in qkv],
            [torch.tensor([0, 4, size - 1], device=DEVICE)],
        ),
        "cache": OpCase(
            partial(attend_with_cache, kernels.flash_packed_attn),
            partial(attend_with_cache, attention_oracles.attend_packed),
            [randn(size, 2, 8), randn(size + 6, 2, 8), randn(size + 6, 2, 12)],
            [torch.tensor(x, device=DEVICE) for x in ([0, 4, size - 1], [0, 7, size + 5], [2, 3])],
        ),
        "relative": OpCase(
            partial(attend_with_relative_bias, kernels.flash_causal_attn),
            partial(attend_with_relative_bias, partial(oracles.attention, causal=True)),
            [randn(2, 2, size - 3, 8), randn(2, 1, size, 8), randn(2, 1, size, 8), randn(2, 9), randn(1, 21)],
            [randint(4, 2, size) == 0, randint(1000, 2, size)],
        ),
        "dense": OpCase(
            lambda q, k, v, bias: kernels.flash_bidirectional_attn(q, k, v, bias=bias, weights="silu", scale=0.125),
            lambda q, k, v, bias: oracles.attention(q, k, v, causal=False, bias=bias, weights="silu", scale=0.125),
            [*(x / 2 for x in qkv), randn(size, size, scale=0.3)],
            [],
        ),
        "full": OpCase(
            lambda h, t, b, y: kernels.chunked_cross_entropy(h, t, y, bias=b, label_smoothing=0.1),
            lambda h, t, b, y: oracles.cross_entropy(h, t, y, bias=b, label_smoothing=0.1),
            [*scoring, randn(23)],
            [targets],
        ),
        "bce": OpCase(kernels.sampled_bce, oracles.sampled_bce, scoring, [targets, randint(23, size, 3)]),
        "softmax": OpCase(
            partial(kernels.sampled_softmax, reduction="none"),
            partial(oracles.sampled_softmax, reduction="none"),
            scoring,
            [targets, randint(23, 1, 5)],
        ),
        "cosine": OpCase(
            partial(compute_cosine_loss, kernels.sampled_softmax),
            partial(compute_cosine_loss, oracles.sampled_softmax),
            [*scoring, torch.full([1], 0.5, device=DEVICE)],
            [targets, torch.tensor([[3, -100, 22, 7, -100]], device=DEVICE)],
        ),
        "linear": OpCase(
            partial(kernels.fused_linear, activation="gelu"),
            partial(oracles.linear, activation="gelu"),
            [qkv[0][0], randn(5, 8, scale=0.3), randn(5)],
            [],
        ),
        "norm": OpCase(
            lambda *x: torch.mul(*kernels.add_layer_norm(*x)),
            lambda *x: torch.mul(*oracles.add_layer_norm(*x)),
            [randn(size, 8), randn(size, 8), randn(8), randn(8)],
            [],
        ),
        "rotary": OpCase(
            lambda *x: torch.mul(*kernels.apply_rotary(*x)),
            lambda *x: torch.mul(*oracles.rotary(*x)),
            [randn(size, 2, 8), randn(size, 2, 8)],
            [randn(size, 4), randn(size, 4)],
        ),
    }[name]


ATTENTION_NAMES = ["padded", "packed", "cache", "relative", "dense"]
NAMES = [*ATTENTION_NAMES, "full", "bce", "softmax", "cosine", "linear", "norm", "rotary"]


@pytest.fixture(params=NAMES)
def case(request, backend):
    return make_case(request.param)


def assert_matches(actual, expected, tolerance=1e-5):
    assert_close([x.double() for x in actual], list(expected), rtol=tolerance, atol=tolerance)


def run_ranking_ops(hidden, table, targets, exclude):
    top = kernels.top_k_items(hidden, table, 3, exclude=exclude, boost=(targets[:, None], hidden[:, :1]))
    return *top, kernels.target_ranks(hidden, table, targets)


def make_ranking_inputs(users=5):
    return randn(users, 8), randn(70, 8), randint(70, users), randint(70, users, 4)


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "seqrec":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def test_op_passes_opcheck(case):
    with OpRecorder() as recorder:
        compute_output_and_grads(case.call, case.float_inputs)
    (forward, args), (backward, backward_args) = recorder.calls
    tracked = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
    assert set(torch.library.opcheck(forward, tracked).values()) == {"SUCCESS"}
    detached = [x.detach() if torch.is_tensor(x) else x for x in backward_args]
    assert set(torch.library.opcheck(backward, detached, test_utils=("test_schema", "test_faketensor")).values()) == {
        "SUCCESS"
    }


def test_ranking_passes_opcheck(backend):
    with OpRecorder() as recorder:
        run_ranking_ops(*make_ranking_inputs())
    assert [set(torch.library.opcheck(*call).values()) for call in recorder.calls] == [{"SUCCESS"}] * 2


@pytest.mark.parametrize("name", NAMES)
def test_op_compiles_to_one_graph_for_all_lengths(name, backend):
    torch.compiler.reset()
    compiled = torch.compile(make_case(name).op, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (19, 11, 40):
        case = make_case(name, size)._replace(op=compiled)
        with torch.compiler.set_stance("default" if size == 19 else "fail_on_recompile"):
            assert_matches(compute_output_and_grads(case.call, case.float_inputs), case.compute_expected())


def test_ranking_compiles_once(backend):
    torch.compiler.reset()
    compiled = torch.compile(run_ranking_ops, fullgraph=True, dynamic=True, backend="aot_eager")
    for users, stance in ((5, "default"), (9, "fail_on_recompile")):
        inputs = make_ranking_inputs(users)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(*inputs), run_ranking_ops(*inputs))


def compute_scaled_dropout_mask(v):
    """With v the identity, this is the dropout mask, scaled."""
    return kernels.flash_bidirectional_attn(0 * v.detach(), 0 * v.detach(), v, dropout_p=0.5)


def make_identity():
    return torch.eye(16, device=DEVICE).repeat(1, 2, 1, 1)


def test_dropout_follows_seed_under_inductor(backend):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda v: torch.stack([compute_scaled_dropout_mask(v), compute_scaled_dropout_mask(v)]), fullgraph=True
    )
    torch.manual_seed(1)
    first, dv = compute_output_and_grads(compiled, [make_identity()])
    second, _ = compute_output_and_grads(compiled, [make_identity()])
    assert len(torch.cat([first, second]).unique(dim=0)) == 4
    assert_close(dv[..., 0], first.sum((0, 3)))
    torch.manual_seed(1)
    assert_close(compute_output_and_grads(compiled, [make_identity()])[0], first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_checkpointing(reentrant, backend):
    v = make_identity().requires_grad_()
    out = checkpoint(compute_scaled_dropout_mask, v, use_reentrant=reentrant)
    out.sum().backward()
    assert_close(v.grad[..., 0], out.sum(2))


def test_backward_uses_backend_of_forward(case, backend):
    """Even a checkpoint, which is then recomputed on the other backend."""
    leaves = [x.requires_grad_() for x in case.float_inputs]
    out = checkpoint(case.call, *leaves, use_reentrant=False)
    with use_backend("torch" if backend == "triton" else "auto"), OpRecorder() as recorder:
        out.sum().backward()
    op, args = recorder.calls[-1]
    assert args[[x.name for x in op._schema.arguments].index("triton")] == (backend == "triton")
    assert_matches([out, *(x.grad for x in leaves)], case.compute_expected())


@pytest.mark.parametrize("name", NAMES)
def test_op_supports_autocast_with_loss_scaling(name, dtype):
    case = make_case(name)
    if dtype == torch.float32:
        pytest.skip("no autocast dtype")
    with torch.autocast(DEVICE.type, dtype):
        out, *grads = compute_output_and_grads(lambda *x: case.call(*x).float() * 1024, case.float_inputs)
        assert case.call(*case.float_inputs).dtype == (dtype if name in (*ATTENTION_NAMES, "linear") else torch.float32)
    assert {x.dtype for x in grads} == {torch.float32}
    assert_matches([x / 1024 for x in (out, *grads)], case.compute_expected(), 16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_op_runs_without_gradients(case, mode):
    with mode():
        out = case.call(*(x.requires_grad_() for x in case.float_inputs))
    assert not out.requires_grad
    assert_matches([out], case.compute_expected()[:1])


def test_op_accumulates_gradients_with_retain_graph(case):
    out = case.call(*(x.requires_grad_() for x in case.float_inputs))
    (0.5 * out).sum().backward(retain_graph=True)
    out.sum().mul(0.5).backward()
    assert_matches([x.grad for x in case.float_inputs], case.compute_expected()[1:])


def test_second_derivative_raises(case):
    out = case.call(*(x.requires_grad_() for x in case.float_inputs))
    (grad,) = torch.autograd.grad(out.sum(), case.float_inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="autograd formula"):
        grad.square().sum().backward()


def test_loss_supports_tied_table(backend):
    items = randint(9, 30)
    targets = randint(9, 30)

    def tie_table(loss):
        return lambda table: loss(table[items].tanh(), table, targets)

    oracles.assert_accurate(tie_table(kernels.chunked_cross_entropy), tie_table(oracles.cross_entropy), [randn(9, 8)])


@pytest.mark.parametrize("name", [*ATTENTION_NAMES, "full", "linear", "norm"])
def test_op_is_deterministic(name, backend):
    case = make_case(name, 70)
    assert_close(*(compute_output_and_grads(case.call, case.float_inputs) for _ in range(2)), rtol=0, atol=0)


def test_cosine_loss_repeats_in_deterministic_mode(backend, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    case = make_case("cosine", 70)
    torch.use_deterministic_algorithms(True)
    try:
        results = [compute_output_and_grads(case.call, case.float_inputs) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_torch_backend_supports_float64(name):
    case = make_case(name)
    assert_matches(
        compute_output_and_grads(case.call, [x.double() for x in case.float_inputs]), case.compute_expected(), 1e-12
    )


class Float64Rejector(TorchDispatchMode):
    """Like Apple's device, raises if any op returns float64, also inside the registered ops."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "seqrec":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **(kwargs or {}))
        result = op(*args, **(kwargs or {}))
        if any(torch.is_tensor(x) and x.dtype == torch.float64 for x in tree_leaves(result)):
            raise TypeError(f"{op} returns float64")
        return result


@pytest.mark.parametrize("name", NAMES)
def test_torch_backend_creates_no_float64(name):
    case = make_case(name)
    with use_backend("torch"), Float64Rejector():
        compute_output_and_grads(case.call, case.float_inputs)


def test_torch_ranking_creates_no_float64():
    with use_backend("torch"), Float64Rejector():
        run_ranking_ops(*make_ranking_inputs())


def test_float64_rejector_sees_inside_ops(monkeypatch):
    monkeypatch.setattr("seqrec.kernels.attention.torch_impl.compute_gap_buckets", lambda gaps, *_: gaps.double())
    case = make_case("relative")
    with use_backend("torch"), Float64Rejector(), pytest.raises(TypeError, match="returns float64"):
        case.call(*case.float_inputs)


@pytest.mark.parametrize("name", ["key_offsets", "candidate_counts", "dense_bias", "key_padding", "mask", "dropout_p"])
def test_standard_ops_reject_unsupported_attention_argument(name):
    x = randn(1, 2, 4, 8)
    offsets = torch.tensor([0, 2], device=DEVICE)
    attend_packed = partial(kernels.flash_packed_attn, x[0], x[0], x[0], offsets, causal=True)
    attend_masked = partial(attend_with_masks, x, x, x, mask=None, causal=False, dropout_p=0.0)
    attend = {
        "key_offsets": partial(attend_packed, key_offsets=offsets),
        "candidate_counts": partial(attend_packed, candidate_counts=offsets[1:]),
        "dropout_p": partial(attend_packed, dropout_p=0.5),
        "dense_bias": partial(attend_masked, bias=randn(4, 4)),
        "key_padding": partial(attend_masked, key_mask=randn(1, 1, 1, 4) > 0),
        "mask": partial(attend_masked, mask=randn(4, 4) > 0),
    }[name]
    with StandardOps(), OpRecorder(), pytest.raises(NotImplementedError, match=f"attention with {name}"):
        attend()


def test_unneeded_gradients_are_not_allocated(backend):
    case = make_case("softmax")
    case.float_inputs[0].requires_grad_()
    with OpRecorder() as recorder:
        case.call(*case.float_inputs).sum().backward()
    op, args = recorder.calls[-1]
    with torch.no_grad():
        assert [x is None for x in op(*args)] == [False, True, True]


@needs_gpu
@pytest.mark.parametrize("name", [*NAMES, "ranking"])
def test_op_is_captured_in_cuda_graph_without_sync(name):
    if name == "ranking":
        run = partial(run_ranking_ops, *make_ranking_inputs())
    else:
        case = make_case(name)

        def run():
            leaves = [x.detach().requires_grad_() for x in case.float_inputs]
            return torch.autograd.grad(case.call(*leaves).sum(), leaves)

    expected = run()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        actual = run()
    graph.replay()
    assert_close(actual, expected)


@needs_gpu
def test_dropout_differs_between_graph_replays():
    v = make_identity()
    graph = torch.cuda.CUDAGraph()
    compute_scaled_dropout_mask(v)
    with torch.cuda.graph(graph):
        out = compute_scaled_dropout_mask(v)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_op_runs_on_non_current_device(case):
    moved = case._replace(
        float_inputs=[x.to("cuda:1") for x in case.float_inputs],
        other_inputs=[x.to("cuda:1") for x in case.other_inputs],
    )
    assert_matches(compute_output_and_grads(moved.call, moved.float_inputs), moved.compute_expected())
