"""The runner: verifies each entry of the registry, and then times it."""

from contextlib import suppress

import pytest
import torch

from seqrec.check.timing import capture_cuda_graph

from .case import SEQREC
from .conftest import TEST_INDEX, TIMING_LOCK, TIMING_ROWS, get_options
from .measure import measure_run, read_clock
from .registry import generate_entries

pytestmark = pytest.mark.benchmark(
    timer=read_clock,
    min_rounds=3,
    **({"max_time": 0.03, "min_time": 0.002} if torch.cuda.is_available() else {"max_time": 0.25}),
)


def pytest_generate_tests(metafunc):
    entries = list(generate_entries(get_options(metafunc.config)))
    metafunc.parametrize("entry", entries, ids=[entry.test_id for entry in entries])


@pytest.fixture(scope="module", autouse=True)
def timing_lock(request, options):
    """With --timing-lock, run every entry once to compile it, and then wait for the exclusive lock."""
    lock = request.config.stash.get(TIMING_LOCK, None)
    if lock is None:
        return
    for entry in (item.callspec.params["entry"] for item in request.session.items if item.module is request.module):
        # The test itself reports a failure. Here the other processes may have exhausted the GPU's memory.
        with suppress(Exception):
            if entry.mode == "eager":
                prepare_run(entry)()
        torch.cuda.empty_cache()
    lock.acquire_exclusive()


def prepare_run(entry):
    if entry.case.verify and entry.mode == "eager":
        entry.case.verify(entry.implementation)
    run = entry.case.implementations[entry.implementation]()
    return capture_cuda_graph(run) if entry.mode == "graph" else run


def test_speed(entry, options, benchmark, request):
    case = entry.case
    benchmark.group = f"{case.group}: {case.shape}"
    benchmark.name = f"{entry.implementation}, {entry.mode}"
    row = {
        "group": case.group,
        "shape": case.shape,
        "mode": entry.mode,
        "implementation": entry.implementation,
        "index": request.node.stash[TEST_INDEX],
    }
    try:
        measurement = measure_run(benchmark, options, case, prepare_run(entry), with_memory=entry.mode == "eager")
    except Exception as error:  # The baselines' libraries share no exception class.
        if entry.implementation.startswith(SEQREC):
            raise
        last_line = str(error).strip().rpartition("\n")[2]
        reason = f"{type(error).__name__}: {last_line[:200]}"
        request.config.stash[TIMING_ROWS].append(row | {"failed": reason})
        pytest.skip(f"baseline {entry.implementation!r} failed on this case. {reason}")
    row |= {"work": case.work, "unit": case.unit, "floor_seconds": case.floor_seconds, "curve": case.curve}
    request.config.stash[TIMING_ROWS].append(row | measurement._asdict())
