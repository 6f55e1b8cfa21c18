from functools import partial

import oracles
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import DEVICE, MATRICES, assert_accurate, compute_output_and_grads, randint, randn

from seqrec.kernels import chunked_cross_entropy, sampled_bce, sampled_softmax
from seqrec.kernels.common.backend import get_current_backend
from seqrec.kernels.losses import torch_impl

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
SAMPLED = {"bce": (sampled_bce, oracles.sampled_bce), "softmax": (sampled_softmax, oracles.sampled_softmax)}
LOSSES = {"full": (chunked_cross_entropy, oracles.cross_entropy), **SAMPLED}
VARIANTS = ["full", "bce shared", "bce per-row", "softmax shared", "softmax per-row"]
parametrize_variant = pytest.mark.parametrize("variant", VARIANTS)


def make_inputs(rows, items, dim, dtype=torch.float32, scale=1.0, ignored=0.2):
    hidden = randn(rows, dim, dtype=dtype, scale=scale)
    table = randn(items, dim, dtype=dtype, scale=dim**-0.5)
    is_ignored = torch.rand(rows, device=DEVICE) < ignored
    return hidden.masked_fill(is_ignored[:, None], torch.nan), table, randint(items, rows).masked_fill(is_ignored, -100)


def make_functions(variant, targets, items, k=37, **options):
    """The op and the oracle, as functions of hidden and table."""
    name, _, sharing = variant.partition(" ")
    if sharing:
        options["negatives"] = randint(items, *([1] * targets.dim() if sharing == "shared" else targets.shape), k)
    return [partial(function, targets=targets, **options) for function in LOSSES[name]]


def pass_bias(function):
    return lambda hidden, table, bias: function(hidden, table, bias=bias)


@parametrize_variant
@pytest.mark.parametrize("peak", [0.2, 8.0], ids=["flat", "peaked"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_loss_matches_float64(variant, peak, reduction, dtype):
    hidden, table, targets = make_inputs(150, 203, 32, dtype, peak)
    assert_accurate(*make_functions(variant, targets, 203, reduction=reduction), [hidden, table])


@parametrize_variant
@pytest.mark.parametrize("dim", [1, 50, 96, 256, 512, 770])
def test_loss_matches_float64_at_other_widths(variant, dim, backend):
    hidden, table, targets = make_inputs(21, 35, dim, torch.float16, 2.0)
    assert_accurate(*make_functions(variant, targets, 35, k=5, reduction="sum"), [hidden, table])


@pytest.mark.parametrize("rows, items", [(5, 2500), (2500, 5), (127, 129), (129, 127), (64, 128), (3, 1)])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_full_softmax_with_bias_splits_either_axis(rows, items, reduction, dtype, monkeypatch):
    monkeypatch.setitem(torch_impl._BYTES_PER_CHUNK, "cpu", 2**14)
    hidden, table, targets = make_inputs(rows, items, 16, dtype, 3.0)
    functions = make_functions("full", targets, items, reduction=reduction)
    assert_accurate(*map(pass_bias, functions), [hidden, table, randn(items, dtype=dtype)])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_label_smoothing_matches_float64(reduction, dtype):
    hidden, table, targets = make_inputs(70, 90, 24, dtype, 3.0)
    functions = make_functions("full", targets, 90, label_smoothing=0.1, reduction=reduction)
    assert_accurate(*map(pass_bias, functions), [hidden, table, randn(90, dtype=dtype)])


@pytest.mark.parametrize("offset", [-200, -95, -15, 35, 85, 200])
def test_full_softmax_handles_large_scores_in_later_rows(offset, dtype, monkeypatch):
    monkeypatch.setitem(torch_impl._BYTES_PER_CHUNK, "cpu", 2**14)
    hidden, table, targets = make_inputs(200, 70, 16, dtype)
    table[:, 0] = 1
    hidden[130:150, 0] = offset
    assert_accurate(*make_functions("full", targets, 70, reduction="none"), [hidden, table])


def test_infinite_bias_masks_items(dtype):
    hidden, table, _ = make_inputs(40, 200, 16, dtype, ignored=0)
    bias = randn(200, dtype=dtype).masked_fill(torch.arange(200, device=DEVICE) < 150, -torch.inf)
    functions = [pass_bias(function) for function in make_functions("full", 150 + randint(50, 40), 200)]
    assert_accurate(*functions, [hidden, table, bias])
    _, _, d_table, d_bias = compute_output_and_grads(functions[0], [hidden, table, bias])
    assert not d_table[:150].any() and not d_bias[:150].any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dim", [16, 200])
def test_exclude_bits_mask_items_per_row(reduction, dim, dtype):
    hidden, table, targets = make_inputs(70, 150, dim, dtype, 3.0)
    bits = (randint(2**32, 5, 70) - 2**31).int().T
    bits[:3] = -1
    bits[3] = 0
    assert_accurate(*make_functions("full", targets, 150, exclude_bits=bits, reduction=reduction), [hidden, table])


def permute_columns(function, order):
    return lambda hidden, table: function(hidden[:, order], table[:, order])


@parametrize_variant
def test_loss_is_accurate_at_logits_of_1e4(variant, backend):
    """A score near 0 is a sum of terms of 1e3. Its rounding depends on their order, so the oracle gets several."""
    hidden, table, targets = make_inputs(40, 90, 16, scale=5000)
    op, oracle = make_functions(variant, targets, 90, reduction="none")
    reordered = [permute_columns(oracle, torch.randperm(16)) for _ in range(8)]
    assert_accurate(op, oracle, [hidden, table], extra_baselines=reordered)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="these inputs show it in a CPU's order of summation")
def test_native_pytorch_error_depends_on_summation_order():
    """The accuracy rule must allow for the order of a sum."""
    hidden, table, targets = make_inputs(40, 90, 16, scale=5000)
    _, oracle = make_functions("bce per-row", targets, 90, reduction="none")
    expected_results = compute_output_and_grads(oracle, [hidden.double(), table.double()])[2]
    orders = [permute_columns(oracle, torch.randperm(16)) for _ in range(20)]
    errors = [
        (compute_output_and_grads(function, [hidden, table])[2] - expected_results).abs().max() for function in orders
    ]
    assert max(errors) > 2 * min(errors) + oracles.ULPS * torch.finfo().eps * expected_results.abs().max()


@parametrize_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_loss_is_finite_at_logits_of_1e9(variant, dtype, backend):
    """Every weight but one is 0. An exponent that kept the rounding of such a score would overflow."""
    hidden, table = (3e4 * randn(rows, 16, dtype=dtype).clamp(-2, 2) for rows in (40, 90))
    op, oracle = make_functions(variant, randint(90, 40), 90)
    grad = torch.tensor(1e-2, device=DEVICE)
    actual_results = compute_output_and_grads(op, [hidden, table], grad)
    expected_results = compute_output_and_grads(oracle, [hidden.double(), table.double()], grad)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual - expected).norm() <= max(1e-5, 8 * torch.finfo(dtype).eps) * expected.norm()


def test_full_softmax_keeps_tiny_loss_of_confident_target(backend):
    table = torch.eye(16, device=DEVICE)
    loss, d_hidden, _ = compute_output_and_grads(
        make_functions("full", torch.tensor([3], device=DEVICE), 16)[0], [30 * table[3:4], table]
    )
    assert loss.item() == pytest.approx(15 * torch.e**-30, rel=1e-4, abs=0)
    assert d_hidden[0, 3].item() == pytest.approx(-15 * torch.e**-30, rel=1e-4, abs=0)


@pytest.fixture(params=["every step", "rare targets"])
def target_comparison(request, monkeypatch, backend):
    """Selects the loops that compare in every step, or those that branch to the comparison for a large table."""
    if request.param == "rare targets":
        if backend != "triton":
            pytest.skip("only the kernels have two loops")
        monkeypatch.setattr("seqrec.kernels.losses.triton_impl.negatives.MIN_ITEMS_FOR_RARE_TARGETS", 1)


@pytest.mark.parametrize("margin", [-300, -60, -30, 20, 60])
def test_full_softmax_keeps_relative_accuracy(margin, dtype, target_comparison):
    """Each target's logit leads the others by about `margin`. At 20 the loss is near 1e-6."""
    item_count = 700
    row_count = 16
    targets = torch.arange(row_count, device=DEVICE) * 43 + 50
    hidden = torch.cat([margin * torch.eye(row_count, device=DEVICE), randn(row_count, 16)], 1).to(dtype)
    table = torch.cat([torch.zeros(item_count, row_count, device=DEVICE), randn(item_count, 16, scale=0.1)], 1).to(
        dtype
    )
    table[targets, torch.arange(row_count)] = 1
    hidden64 = hidden.double().requires_grad_()
    table64 = table.double().requires_grad_()
    scores = hidden64 @ table64.T
    target_scores = scores.gather(1, targets[:, None])
    others = (scores - target_scores).scatter(1, targets[:, None], -torch.inf)
    expected_loss = torch.nn.functional.softplus(others.logsumexp(1), threshold=100).mean()
    expected_grads = torch.autograd.grad(expected_loss, [hidden64, table64])
    loss, *grads = compute_output_and_grads(partial(chunked_cross_entropy, targets=targets), [hidden, table])
    # The PyTorch backend rounds bfloat16 logits.
    rounds_logits = dtype == torch.bfloat16 and get_current_backend() == "torch"
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-2 if rounds_logits else 1e-4, abs=0)
    # Float16 cannot hold the gradients of a tiny loss.
    if dtype != torch.float16 or margin < 0:
        for actual, expected in zip(grads, expected_grads, strict=True):
            assert (actual - expected).norm() < max(1e-4, 2 * torch.finfo(dtype).eps) * expected.norm()


def test_full_softmax_finds_targets_in_every_step(dtype, target_comparison):
    """Targets at both ends of a step, several in one step, and steps without any, on both axes."""
    hidden, table, targets = make_inputs(600, 650, 16, dtype, 2.0, ignored=0)
    targets[:] = 300
    targets[[0, 126, 127, 129, 400, 599]] = torch.tensor([0, 127, 128, 511, 512, 649], device=DEVICE)
    assert_accurate(*make_functions("full", targets, 650), [hidden, table])


@pytest.mark.parametrize("offset", [-3e3, 3e3, 1e9])
def test_full_softmax_falls_back_for_huge_equal_logits(offset, dtype, target_comparison):
    """The loss is log(item_count), and a shift that was rounded would change it and the gradients."""
    hidden, table, targets = make_inputs(150, 200, 16, dtype, ignored=0)
    hidden[:, :8] = 0
    table[:, 8:] = 0
    bias = torch.full([200], offset, device=DEVICE)
    op, oracle = make_functions("full", targets, 200)
    actual = compute_output_and_grads(partial(op, bias=bias), [hidden, table])
    expected = compute_output_and_grads(oracle, [hidden.double(), table.double()])
    if get_current_backend() == "torch" and dtype == torch.bfloat16:
        pytest.skip("the PyTorch backend rounds the bias to bfloat16, as native PyTorch does")
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert (actual_part - expected_part).norm() < max(1e-5, 2 * torch.finfo(dtype).eps) * expected_part.norm()


def test_float16_mean_neither_overflows_nor_underflows(backend):
    """The sum of these losses overflows float16, and their gradients over the row count underflow it."""
    hidden, table, targets = make_inputs(3000, 60, 16, torch.float16, 20.0, ignored=0)
    op, oracle = make_functions("full", targets, 60)
    grad = torch.tensor(1e-2, device=DEVICE)
    actual_results = compute_output_and_grads(op, [hidden, table], grad)
    expected_results = compute_output_and_grads(oracle, [hidden.double(), table.double()], grad)
    assert expected_results[0] * 3000 > torch.finfo(torch.float16).max
    torch.testing.assert_close(actual_results[0].double(), expected_results[0], rtol=1e-5, atol=0)
    torch.testing.assert_close(
        actual_results[2].double(), expected_results[2], rtol=0, atol=1e-3 * expected_results[2].abs().max()
    )


@parametrize_variant
@pytest.mark.parametrize("rows", [0, 9])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_loss_is_zero_without_active_rows(variant, rows, reduction, backend):
    hidden, table, targets = make_inputs(rows, 20, 8, ignored=1)
    results = compute_output_and_grads(make_functions(variant, targets, 20, reduction=reduction)[0], [hidden, table])
    assert not any(x.any() for x in results)


@parametrize_variant
def test_loss_takes_ignore_index_zero_and_leading_axes(variant, backend):
    targets = randint(6, 4, 9).int()
    assert_accurate(
        *make_functions(variant, targets, 6, k=3, ignore_index=0, reduction="none"), [randn(4, 9, 8), randn(6, 8)]
    )


@pytest.mark.parametrize("name", SAMPLED)
@pytest.mark.parametrize("leading", [(4, 1), (1, 9)])
def test_negatives_broadcast_along_one_axis(name, leading, backend):
    options = {"targets": randint(30, 4, 9), "negatives": randint(30, *leading, 5).int()}
    assert_accurate(*(partial(function, **options) for function in SAMPLED[name]), [randn(4, 9, 8), randn(30, 8)])


@pytest.mark.parametrize("variant", VARIANTS[1:])
@pytest.mark.parametrize("items, k", [(3, 20), (900, 1), (900, 0), (900, 7), (1, 2)])
def test_repeated_ids_accumulate_for_any_k(variant, items, k, backend):
    hidden, table, targets = make_inputs(45, items, 16)
    op, oracle = make_functions(variant, targets, items, k=k)
    # The oracle first sums a row's terms. PyTorch's `embedding` adds them to the table one by one, as the op does.
    lookup_oracle = partial(oracle, by_lookup=True)
    assert_accurate(op, oracle, [hidden, table], extra_baselines=[lookup_oracle])


@pytest.mark.parametrize("is_cpu", [True, False])
def test_scatter_sorted_sums_frequent_id_accurately(is_cpu, monkeypatch):
    """One running sum of these 2,000 positive terms per item is over 6 ulps off."""
    if not is_cpu:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    vectors = randn(300, 64).abs()
    ids = randint(3, 300, 20).int()
    factors = randn(300, 20).abs()
    terms = (factors.double().unsqueeze(2) * vectors.unsqueeze(1)).flatten(0, 1)
    expected = terms.new_zeros(5, 64).index_add_(0, ids.flatten(), terms)
    error = (torch_impl.scatter_sorted(vectors, ids, factors, 5) - expected).abs().max()
    assert error <= oracles.ULPS * torch.finfo().eps * expected.max()


@pytest.mark.parametrize("sharing", ["shared", "per-row"])
def test_positive_weight_and_log_q_match_float64(sharing, backend):
    hidden, table, targets = make_inputs(50, 40, 16, scale=2.0)
    assert_accurate(*make_functions(f"bce {sharing}", targets, 40, positive_weight=0.3), [hidden, table])
    assert_accurate(*make_functions(f"softmax {sharing}", targets, 40, log_q=randn(40).log_softmax(0)), [hidden, table])


def test_sampled_loss_takes_many_shared_negatives(dtype):
    hidden, table, targets = make_inputs(9, 500, 16, dtype, 2.0)
    for variant in ("bce shared", "softmax shared"):
        assert_accurate(*make_functions(variant, targets, 500, k=2200), [hidden, table])


def test_negatives_of_ignored_rows_are_not_validated(backend):
    hidden, table, targets = make_inputs(30, 40, 8, ignored=0.5)
    negatives = randint(40, 30, 4).masked_fill((targets < 0)[:, None], -100)
    assert_accurate(*(partial(f, targets=targets, negatives=negatives) for f in SAMPLED["bce"]), [hidden, table])


@settings(max_examples=40)
@given(
    variant=st.sampled_from(VARIANTS),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(1, 40), st.integers(1, 35)),
    layouts=st.tuples(*[st.sampled_from(sorted(MATRICES))] * 2),
    ignored=st.sampled_from([0, 0.5]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_loss_takes_any_shape_and_strides(backend, variant, sizes, layouts, ignored, reduction):
    torch.manual_seed(sum(sizes))
    rows, items, dim, k = sizes
    targets = make_inputs(2 * rows, items, 1, ignored=ignored)[2][::2]
    inputs = [MATRICES[layouts[0]](rows, dim), MATRICES[layouts[1]](items, dim)]
    grad = randn(rows, 2)[:, 0] if reduction == "none" else None
    assert_accurate(
        *make_functions(variant, targets, items, k=k, reduction=reduction), inputs, grad=grad, floor=max(rows, dim)
    )


@parametrize_variant
@pytest.mark.parametrize("input_index", [0, 1], ids=["frozen table", "frozen hidden"])
def test_loss_computes_one_gradient(variant, input_index, backend):
    *inputs, targets = make_inputs(30, 40, 8)
    op, _ = make_functions(variant, targets, 40)
    expected = compute_output_and_grads(op, inputs)[1 + input_index]
    inputs[input_index].requires_grad_()
    op(*inputs).backward()
    torch.testing.assert_close(inputs[input_index].grad, expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_full_softmax_computes_only_bias_gradient(reduction, backend):
    hidden, table, targets = make_inputs(30, 40, 8)
    functions = (partial(pass_bias(f), hidden, table) for f in make_functions("full", targets, 40, reduction=reduction))
    torch.testing.assert_close(*(compute_output_and_grads(function, [table[:, 0]]) for function in functions))


@pytest.mark.parametrize("variant", VARIANTS[1:])
def test_sampled_loss_repeats_in_deterministic_mode(variant, backend, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    hidden, table, targets = make_inputs(200, 7, 16)
    op, oracle = make_functions(variant, targets, 7, k=9)
    torch.use_deterministic_algorithms(True)
    try:
        assert_accurate(op, oracle, [hidden, table])
        torch.testing.assert_close(*(compute_output_and_grads(op, [hidden, table]) for _ in range(2)), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_full_softmax_takes_wide_rows_with_bias_and_exclusions(dtype):
    hidden, table, targets = make_inputs(70, 100, 768, dtype, 3.0)
    functions = make_functions("full", targets, 100, exclude_bits=randint(2**20, 70, 4).int())
    assert_accurate(*map(pass_bias, functions), [hidden, table, randn(100, dtype=dtype)])


@pytest.mark.parametrize("variant", VARIANTS[1:])
@pytest.mark.parametrize("items", [12, 5000])
@pytest.mark.parametrize("gpu_code_path", [False, True])
def test_sparse_gradient_equals_dense_and_holds_only_used_rows(variant, items, gpu_code_path, backend, monkeypatch):
    if gpu_code_path:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    hidden, table, targets = make_inputs(30, items, 16)
    op, oracle = make_functions(variant, targets, items, k=5, **{"log_q": randn(items)} if "softmax" in variant else {})
    *actual_results, sparse = compute_output_and_grads(partial(op, sparse_grad=True), [hidden, table])
    expected_results = compute_output_and_grads(oracle, [hidden.double(), table.double()])
    torch.testing.assert_close([*actual_results, sparse.to_dense()], [x.float() for x in expected_results])
    is_active = targets >= 0
    negatives = op.keywords["negatives"]
    used = torch.cat(
        [targets[is_active], (negatives if "shared" in variant else negatives[is_active]).flatten()]
    ).unique()
    assert torch.equal(sparse.coalesce().indices()[0], used)


@pytest.mark.parametrize("rows", [0, 9])
def test_sparse_gradient_is_zero_without_active_rows(rows, backend):
    hidden, table, targets = make_inputs(rows, 20, 8, ignored=1)
    loss, _, sparse = compute_output_and_grads(
        make_functions("bce per-row", targets, 20, sparse_grad=True)[0], [hidden, table]
    )
    assert loss == 0 and not sparse.to_dense().any()


def test_sparse_adam_trains_tied_table(backend):
    embedding = torch.nn.Embedding(1000, 16, sparse=True, device=DEVICE)
    items = torch.arange(10, device=DEVICE)
    optimizer = torch.optim.SparseAdam(embedding.parameters(), 0.1)
    before = embedding.weight.clone()
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(
            sampled_softmax(embedding(items), embedding.weight, items + 10, items[None] + 10, sparse_grad=True)
        )
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10 and torch.equal(embedding.weight[20:], before[20:])


@pytest.mark.parametrize("sharing", ["shared", "per-row"])
def test_positive_weight_tensor_gets_gradient(sharing, backend):
    hidden, table, targets = make_inputs(30, 40, 16)
    functions = (
        lambda h, t, w, f=f: f(h, t, positive_weight=w) for f in make_functions(f"bce {sharing}", targets, 40, k=4)
    )
    assert_accurate(*functions, [hidden, table, randn().abs()])


def pass_temperature(function):
    return lambda hidden, table, temperature: function(hidden, table, temperature=temperature)


@parametrize_variant
@pytest.mark.parametrize("normalize", [False, True], ids=["dot", "cosine"])
def test_learned_temperature_matches_float64(variant, normalize, dtype):
    hidden, table, targets = make_inputs(45, 83, 24, dtype, 0.5)
    table *= 1 + randint(3, 83, 1)
    functions = make_functions(variant, targets, 83, k=11, normalize=normalize, reduction="none")
    temperature = torch.tensor(0.0625, dtype=dtype, device=DEVICE)
    grad = randn(45, dtype=dtype).abs()  # so that the temperature's gradient is no cancellation
    assert_accurate(*map(pass_temperature, functions), [hidden, table, temperature], grad=grad)


def test_temperature_does_not_divide_bias_or_log_q(dtype):
    hidden, table, targets = make_inputs(45, 83, 24, dtype, 3.0)
    bias = randn(83, dtype=dtype, scale=3.0)
    options = {"normalize": True, "temperature": 0.07}
    functions = make_functions("full", targets, 83, label_smoothing=0.1, **options)
    assert_accurate(*map(pass_bias, functions), [hidden, table, bias])
    assert_accurate(*make_functions("softmax per-row", targets, 83, k=5, log_q=bias, **options), [hidden, table])


@pytest.mark.parametrize("variant", ["full", "bce shared", "softmax per-row"])
def test_temperature_does_not_overflow_float16(variant, backend):
    """hidden / temperature is far past float16's range."""
    hidden, table, targets = make_inputs(21, 35, 16, torch.float16, 1e4)
    op, oracle = make_functions(variant, targets, 35, k=5, temperature=0.01)
    grad = torch.tensor(1e-3, device=DEVICE)
    actual_results = compute_output_and_grads(op, [hidden, table], grad)
    expected_results = compute_output_and_grads(oracle, [hidden.double(), table.double()], grad)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual - expected).norm() <= 2 * torch.finfo(torch.float16).eps * expected.norm()


def test_temperature_gets_gradient_with_frozen_vectors(backend):
    hidden, table, targets = make_inputs(21, 35, 16)
    functions = (partial(pass_temperature(f), hidden, table) for f in make_functions("full", targets, 35))
    temperature = torch.tensor([0.2], device=DEVICE)
    torch.testing.assert_close(*(compute_output_and_grads(function, [temperature]) for function in functions))


@pytest.mark.parametrize("variant", VARIANTS[1:])
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_ignored_negatives_are_left_out(variant, ignore_index, dtype):
    """Row 0 of the table is never read. 700 shared negatives are split, and the last splits hold only padding."""
    name, _, sharing = variant.partition(" ")
    hidden, table, _ = make_inputs(21, 60, 16, dtype, 4.0, ignored=0)
    targets = (1 + randint(59, 21)).index_fill(0, randint(21, 3), ignore_index)
    negatives = 1 + (randint(59, 1, 700) if sharing == "shared" else randint(59, 21, 9))
    negatives[randint(5, *negatives.shape) > 0] = ignore_index
    op, oracle = (partial(f, targets=targets, negatives=negatives, ignore_index=ignore_index) for f in SAMPLED[name])
    nan_row = torch.zeros_like(table).index_fill(0, targets.new_zeros(1), torch.nan)
    assert_accurate(lambda hidden, table: op(hidden, table + nan_row), oracle, [hidden, table])


@pytest.mark.parametrize("name", SAMPLED)
@pytest.mark.parametrize("row_count", [1, 9], ids=["shared", "per-row"])
def test_only_ignored_negatives_equal_no_negatives(name, row_count, backend):
    hidden, table, targets = make_inputs(9, 20, 8)
    negatives = torch.full([row_count, 3], -100, dtype=torch.int32, device=DEVICE)
    functions = (partial(SAMPLED[name][0], targets=targets, negatives=x) for x in (negatives, negatives[:, :0]))
    torch.testing.assert_close(*(compute_output_and_grads(function, [hidden, table]) for function in functions))


@pytest.mark.parametrize("variant", ["bce per-row", "softmax shared"])
@pytest.mark.parametrize("sparse_grad", [False, True])
def test_cosine_loss_reads_and_updates_only_used_rows(variant, sparse_grad, backend):
    hidden, table, targets = make_inputs(21, 500, 16)
    op, oracle = make_functions(variant, targets, 500, k=5, normalize=True)
    negatives = op.keywords["negatives"]
    negatives[:, 1::2] = -100
    temperature = torch.tensor(0.1, device=DEVICE)
    expected = compute_output_and_grads(pass_temperature(oracle), [x.double() for x in (hidden, table, temperature)])
    is_used = expected[2].any(1)
    table[~is_used] = torch.nan
    actual = compute_output_and_grads(
        pass_temperature(partial(op, sparse_grad=sparse_grad)), [hidden, table, temperature]
    )
    torch.testing.assert_close([x.to_dense() for x in actual], [x.float() for x in expected])
    assert actual[2].is_sparse == sparse_grad
    if sparse_grad:
        assert torch.equal(actual[2].coalesce().indices()[0], is_used.nonzero()[:, 0])
