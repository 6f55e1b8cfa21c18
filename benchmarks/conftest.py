"""The command-line options of `pytest benchmarks/`, its results file and its summary table."""

import os
import platform
import subprocess
from datetime import date
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

TIMING_ROWS = pytest.StashKey[list]()
COUNT_ROWS = pytest.StashKey[list]()
TEST_INDEX = pytest.StashKey[int]()  # before sharding, so that the shards' rows can be merged in order
TIMING_LOCK = pytest.StashKey[object]()
_VERSIONED_PACKAGES = ("torch", "triton", "liger_kernel", "cut_cross_entropy")


def pytest_addoption(parser):
    group = parser.getgroup("seqrec benchmarks")
    group.addoption("--full", action="store_true", help="add whole epochs, compiled baselines and the largest inputs")
    group.addoption("--tiny", action="store_true", help="run every case at a minimal size, as a smoke test")
    group.addoption("--results", type=Path, help="write the results to this JSON file")
    group.addoption("--rectools-python", help="a Python executable that has RecTools installed")
    group.addoption("--ml1m", help="path of ML-1M, to use instead of a generated log of its shape")
    group.addoption("--beauty", help="path of Amazon Beauty, to use instead of a generated log of its shape")
    group.addoption("--shard", metavar="I/N", default="0/1", help="run every N-th case, starting at index I")
    group.addoption("--timing-lock", type=Path, help="processes that share this file compile in parallel, time in turn")


def pytest_configure(config):
    config.stash[TIMING_ROWS] = []
    config.stash[COUNT_ROWS] = []
    lock_path = config.getoption("timing_lock", None)
    if lock_path:
        from .timing_lock import TimingLock  # POSIX only

        config.stash[TIMING_LOCK] = TimingLock(lock_path)


def _get_case_id(item):
    entry = item.callspec.params.get("entry") if hasattr(item, "callspec") else None
    return id(entry.case) if entry else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Keep this shard's tests. All implementations of a case belong to one shard."""
    shard_index, shard_count = map(int, config.getoption("shard", "0/1").split("/"))
    case_indices = {case_id: index for index, case_id in enumerate(dict.fromkeys(map(_get_case_id, items)))}
    for index, item in enumerate(items):
        item.stash[TEST_INDEX] = index
    items[:] = [item for item in items if case_indices[_get_case_id(item)] % shard_count == shard_index]


@cache
def get_options(config):
    import torch

    from .case import Options

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    return Options(device, *(config.getoption(name, None) for name in Options._fields[1:]))


@pytest.fixture(scope="session")
def options(request):
    from seqrec.kernels import use_backend
    from seqrec.runtime.hardware import keep_freed_memory

    keep_freed_memory()  # The trainer sets these allocator options, so the baselines get them too.
    with use_backend("triton" if os.environ.get("TRITON_INTERPRET") == "1" else "auto"):
        yield get_options(request.config)


@cache
def _describe_machine(config):
    import torch
    from cpuinfo import get_cpu_info

    from seqrec.kernels.common.backend import INTERPRETED, runs_on_triton

    options = get_options(config)
    if options.is_gpu:
        hardware = torch.cuda.get_device_name()
    else:
        processor = get_cpu_info().get("brand_raw", platform.machine())
        hardware = f"{processor} ({torch.backends.cpu.get_cpu_capability()}), threads: {torch.get_num_threads()}"
    commit = subprocess.getoutput("git describe --always --dirty") if Path(".git").exists() else None
    backend = "Triton" if runs_on_triton(options.device, options.dtype) else "PyTorch"
    installed_packages = [name for name in _VERSIONED_PACKAGES if find_spec(name)]
    return {
        "hardware": hardware,
        "backend": "Triton interpreter (times are not representative)" if INTERPRETED else backend,
        "dtype of the ops": str(options.dtype).removeprefix("torch."),
        "versions": ", ".join(f"{name} {metadata.version(name)}" for name in installed_packages),
        "logs": "real" if options.ml1m and options.beauty else "real ML-1M" if options.ml1m else "generated",
        "commit": commit or "unknown",
        "date": str(date.today()),
    }


def _collect_results(config):
    return {"machine": _describe_machine(config), "rows": config.stash[TIMING_ROWS], "counts": config.stash[COUNT_ROWS]}


@pytest.fixture(autouse=True)
def save_results(request):
    """Rewrite the results file after each test, so that a killed run keeps what it has measured."""
    from seqrec.runtime.files import write_json

    yield
    results_path = request.config.getoption("results", None)
    if results_path:
        write_json(results_path, _collect_results(request.config))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    from .report import render_markdown

    if config.stash[TIMING_ROWS] or config.stash[COUNT_ROWS]:
        terminalreporter.section("seqrec against the baselines")
        terminalreporter.write_line(render_markdown(_collect_results(config)))
