import oracles
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import DEVICE, randint, randn

from seqrec.kernels import MISS, target_ranks, top_k_items
from seqrec.kernels.ranking import torch_impl
from seqrec.kernels.ranking.ops import find_top_k_variants

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, backend):
    monkeypatch.setattr(torch_impl, "_ITEMS_PER_BLOCK", 256)
    monkeypatch.setattr(torch_impl, "_MAX_FLOATS_OF_ITEMS", 0)
    monkeypatch.setattr(torch_impl, "_MIN_SCREENED", 512)
    if backend == "triton":
        monkeypatch.setattr("seqrec.kernels.ranking.triton_impl.forward._GROUPS_PER_PASS", 2**14)


def make_small_integers(*shape, dtype=torch.float32):
    """Their scores are exact in every dtype, and full of ties."""
    return (randint(5, *shape) - 2).to(dtype)


def check_ranking(hidden, table, k, targets, allow=None, **options):
    scores, items = top_k_items(hidden, table, k, allow=allow, **options)
    expected = oracles.top_k(oracles.compute_item_scores(hidden, table, allow=allow, **options), k)
    torch.testing.assert_close((scores.double(), items), expected, rtol=1e-5, atol=1e-5)
    ranks = oracles.ranks(oracles.compute_item_scores(hidden, table, **options), targets, MISS)
    assert torch.equal(target_ranks(hidden, table, targets, **options), ranks)


@pytest.mark.parametrize("k", [1, 10, 100])
def test_ranking_handles_ties_exclusions_and_allow_list(k, dtype):
    hidden = make_small_integers(19, 20, dtype=dtype)
    table = make_small_integers(1100, 20, dtype=dtype)
    targets = randint(1100, 19)
    best = (hidden.float() @ table.float().T).topk(30).indices
    exclude = torch.cat([best[:, ::2], best[:, :2], randint(1101, 19, 90) - 1], 1)
    exclude[:3, -1] = targets[:3]
    exclude[3] = -1
    check_ranking(
        hidden, table, k, targets, randint(4, 1100) > 0, exclude=exclude, bias=make_small_integers(1100, dtype=dtype)
    )


@pytest.mark.parametrize("items, k", [(200, 1), (1100, 10), (30, 40)])
def test_top_k_handles_repeated_negative_tied_and_filtered_boosts(items, k, dtype):
    hidden = make_small_integers(7, 20, dtype=dtype)
    table = make_small_integers(items, 20, dtype=dtype)
    best = (hidden.float() @ table.float().T).topk(5).indices
    boosted = torch.cat([best, best[:, :2], randint(items + 1, 7, 30) - 1], 1)
    boosted[0] = -1
    amounts = 9 * make_small_integers(7, 37)
    options = {
        "exclude": boosted[:, 4::5],
        "allow": randint(4, items) > 0,
        "bias": make_small_integers(items, dtype=dtype),
    }
    for filters in ({}, options):
        scores, rows = top_k_items(hidden, table, k, boost=(boosted, amounts), **filters)
        expected = oracles.top_k(oracles.compute_item_scores(hidden, table, boost=(boosted, amounts), **filters), k)
        torch.testing.assert_close((scores.double(), rows), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dim", [1, 50, 200, 770])
def test_ranking_matches_float64_at_any_width(dim, dtype):
    check_ranking(randn(5, dim, dtype=dtype), randn(130, dim, dtype=dtype, scale=dim**-0.5), 7, randint(130, 5))


@pytest.mark.parametrize("k", [1, 7, 40])
@pytest.mark.parametrize("order", ["ascending", "descending", "shuffled"])
@pytest.mark.parametrize("copies", [1, 2, 3])
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_torch_ranking_handles_wide_blocks_in_any_order(monkeypatch, k, order, copies):
    monkeypatch.setattr(torch_impl, "_ITEMS_PER_BLOCK", 4096)
    rows = torch.arange(11_000, device=DEVICE)
    rows = {"ascending": rows, "descending": rows.flip(0), "shuffled": rows[torch.randperm(len(rows))]}[order]
    table = torch.stack([rows // copies, rows % 2], 1).float()
    hidden = torch.tensor([[1.0, 0], [-1, 0], [1, 0.5], [1, 50], [0, 1]], device=DEVICE)
    check_ranking(hidden, table, k, randint(len(rows), 5), exclude=(hidden @ table.T).topk(9).indices[:, 1::3])


def test_ranking_takes_more_users_than_one_tile(backend):
    hidden = make_small_integers(150, 8, dtype=torch.float16)
    table = make_small_integers(70, 8, dtype=torch.float16)
    check_ranking(hidden, table, 1, randint(70, 150), exclude=randint(70, 150, 9).int())


@pytest.mark.parametrize("users", [1, 3])
def test_equal_items_tie_at_any_position(users, dtype):
    table = randn(1, 50, dtype=dtype).repeat(601, 1)
    hidden = randn(users, 50, dtype=dtype)
    targets = torch.tensor([600, 0, 300][:users], device=DEVICE)
    assert target_ranks(hidden, table, targets).tolist() == [601] * users
    assert top_k_items(hidden, table, 70)[1].tolist() == [list(range(70))] * users


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_nan_is_never_recommended_and_counts_against_the_target(backend):
    hidden = make_small_integers(4, 8)
    table = make_small_integers(300, 8)
    hidden[1] = torch.nan
    table[64:128] = torch.nan
    table[5] = torch.nan
    check_ranking(hidden, table, 5, torch.tensor([0, 0, 5, 299], device=DEVICE))


def test_top_k_pads_when_items_are_too_few(backend):
    scores, items = top_k_items(
        torch.ones(1, 1, device=DEVICE), torch.arange(3.0, device=DEVICE)[:, None], 4, exclude=randint(1, 1, 1) + 1
    )
    assert (scores.tolist(), items.tolist()) == ([[2, 0, -torch.inf, -torch.inf]], [[2, 0, -1, -1]])


def test_ranking_takes_zero_users(backend):
    check_ranking(randn(0, 8), randn(9, 8), 3, randint(9, 0))


@settings(max_examples=20)
@given(
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 400), st.integers(1, 40), st.integers(1, 80), st.integers(0, 60))
)
def test_ranking_takes_any_shape_and_strides(backend, sizes):
    torch.manual_seed(sum(sizes))
    users, items, dim, k, excluded = sizes
    hidden = make_small_integers(dim, users).T
    table = make_small_integers(items, 2 * dim)[:, ::2]
    check_ranking(hidden, table, k, randint(items, users, 2)[:, 0], exclude=randint(items + 1, excluded, users).T - 1)


@pytest.mark.parametrize("group_count", [12, 60], ids=["within capacity", "slow path"])
def test_top_k_separates_scores_that_tf32_cannot(group_count, backend):
    """Each group has one item near the top. TF32 truncates the margin of the best three, and ranks the others first."""
    table = torch.zeros(64 * group_count, 16, device=DEVICE)
    top_items = torch.arange(group_count, device=DEVICE) * 64 + 5
    table[top_items] = 1
    table[top_items[:-3], 1:] += 2.0**-10
    table[top_items[-3:]] += 2.0**-10 - torch.tensor([[3.0], [1], [2]], device=DEVICE) * 2.0**-20
    _, items = top_k_items(torch.ones(2, 16, device=DEVICE), table, 3)
    assert items.tolist() == [top_items[[-2, -1, -3]].tolist()] * 2


@pytest.mark.parametrize("k", [3, 600])
def test_top_k_handles_long_rows_with_ties_and_infinities(k, backend):
    hidden = make_small_integers(2, 4).abs() + 1
    table = make_small_integers(2500, 4)
    table[77] = torch.inf
    table[1999] = -torch.inf
    expected = oracles.top_k(oracles.compute_item_scores(hidden, table), k)
    scores, items = top_k_items(hidden, table, k)
    torch.testing.assert_close((scores.double(), items), expected, rtol=0, atol=0)


def test_top_k_variants_match_separate_calls(monkeypatch):
    monkeypatch.setattr(torch_impl, "_ITEMS_PER_BLOCK", 64)
    monkeypatch.setattr(torch_impl, "_ITEMS_PER_RESULT", 1)
    monkeypatch.setitem(torch_impl._SCORES_PER_BLOCK, "cpu", 64 * 5)
    hidden, table, bias = randn(11, 9), randn(301, 9), randn(301)
    exclude, boosted = randint(302, 2, 11, 40) - 1
    variants = [(bias, exclude, (boosted, randn(11, 40))), (None, exclude, None), (-bias, None, None)]
    for actual, (bias, exclude, boost) in zip(find_top_k_variants(hidden, table, 7, variants), variants, strict=True):
        expected = top_k_items(hidden, table, 7, bias=bias, exclude=exclude, boost=boost)
        assert all(map(torch.equal, actual, expected))
