import pytest
import torch
from oracles import randint

pytest.importorskip("triton")
from seqrec.kernels.common.partial_sums import add_partial_sums


@pytest.mark.parametrize("count", [2, 17, 64, 65, 300])
def test_partial_sums_reduce_in_flat_and_tall_tiles(count):
    """Integers, so that every order gives the same sum."""
    partial_sums = [randint(9, count, *shape).float() for shape in ((7, 19), (7,))]
    grads = [torch.full_like(x[0], torch.nan, dtype=torch.float16) for x in partial_sums]
    add_partial_sums(partial_sums, grads, count)
    torch.testing.assert_close(grads, [x.sum(0).half() for x in partial_sums], rtol=0, atol=0)
