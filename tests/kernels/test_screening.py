"""The CPU's top-k for many users of a large table, against float64."""

import oracles
import pytest
import torch

from seqrec.kernels import top_k_items, use_backend
from seqrec.kernels.ranking import screening, torch_impl
from seqrec.kernels.ranking.ops import find_top_k_variants

USER_COUNT = 67
ITEM_COUNT = 70_001
K = 10


@pytest.fixture(autouse=True)
def scanned_user_counts(monkeypatch):
    """The users of each call that scores the whole table without screening."""
    counts = []
    scan_blocks = torch_impl._scan_blocks

    def count_users(rankings, k):
        counts.append(len(rankings[0].hidden))
        return scan_blocks(rankings, k)

    monkeypatch.setattr(torch_impl, "_scan_blocks", count_users)
    monkeypatch.setattr(screening, "_MAX_USERS_PER_TILE", 40)
    with use_backend("torch"):
        yield counts


def assert_matches_oracle(actual, hidden, table, **options):
    expected = oracles.top_k(oracles.compute_item_scores(hidden, table, **options), K)
    torch.testing.assert_close((actual[0].double(), actual[1]), expected, rtol=1e-5, atol=1e-5)


def test_screening_applies_bias_exclusions_and_boosts(scanned_user_counts):
    hidden, table, bias = torch.randn(USER_COUNT, 9), torch.randn(ITEM_COUNT, 9), torch.randn(ITEM_COUNT)
    bias[-1] = 30  # in the last group, which is not full
    table[64:84] = 9 * hidden[0] + torch.randn(20, 9)  # one user's whole list is in one group
    best = (hidden @ table.T + bias).topk(40).indices
    exclude = torch.cat([best[:, 1:24:2], torch.full((USER_COUNT, 2), -1)], 1)
    boosted = torch.cat([best[:, :3], best[:, :1], torch.randint(-1, ITEM_COUNT, (USER_COUNT, 30))], 1)
    variants = [(bias, exclude, (boosted, 9 * torch.randn(boosted.shape))), (None, None, None)]
    for actual, (bias, exclude, boost) in zip(find_top_k_variants(hidden, table, K, variants), variants, strict=True):
        assert_matches_oracle(actual, hidden, table, bias=bias, exclude=exclude, boost=boost)
    assert scanned_user_counts == []


def test_screening_scans_users_whose_shortlist_is_demoted(scanned_user_counts):
    hidden, table = torch.randn(USER_COUNT, 9), torch.randn(ITEM_COUNT, 9)
    amounts = torch.zeros(USER_COUNT, 50)
    amounts[[3, 60]] = -100
    boost = (hidden @ table.T).topk(50).indices, amounts
    assert_matches_oracle(top_k_items(hidden, table, K, boost=boost), hidden, table, boost=boost)
    assert scanned_user_counts == [2]


@pytest.mark.parametrize("case", ["ties", "nan item", "nan user", "few allowed"])
def test_screening_keeps_rules_for_ties_nan_and_short_lists(case):
    hidden, table = torch.randn(USER_COUNT, 9), torch.randn(ITEM_COUNT, 9)
    allow = torch.arange(ITEM_COUNT) % (10_000 if case == "few allowed" else 1) == 0
    if case == "ties":
        hidden, table = hidden.round(), table.round().clamp(-1, 1)
    elif case == "nan item":
        table[::1000] = torch.nan
    elif case == "nan user":
        hidden[5] = torch.nan
    assert_matches_oracle(top_k_items(hidden, table, K, allow=allow), hidden, table, allow=allow)
