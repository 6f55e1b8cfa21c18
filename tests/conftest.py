import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests in slow_tests.txt")
    parser.addoption(
        "--card",
        choices=["sm_80", "sm_86", "sm_89", "sm_90", "sm_120"],
        help="run the Triton kernels as compiled for this GPU architecture, in the simulator",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("slow") or config.getoption("card") or torch.cuda.is_available():
        return
    prefixes = tuple(Path(__file__).with_name("slow_tests.txt").read_text().splitlines())
    for item in items:
        if item.name.startswith(prefixes):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


def pytest_collection_finish():
    # Tracing and interpreting allocate many objects, and each full collection would scan all imported modules.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"  # for the workers, and for the processes that they start
    # Triton reads this when it is imported, so one process either interprets its kernels or compiles them.
    if config.getoption("card"):
        os.environ.pop("TRITON_INTERPRET", None)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # The simulator runs the PTX, so ptxas only has to accept it.
        os.environ |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    elif not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def launches(request):
    """Sets up the simulator or the interpreter if there is no GPU. With --card, it is the list of launches."""
    architecture = request.config.getoption("card")
    if architecture:
        from tests.simulator import simulate_device

        with simulate_device(architecture) as recorded_launches:
            yield recorded_launches
    elif os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
        from interpreter import patch_interpreter

        with patch_interpreter():
            yield None
    else:
        yield None


@pytest.fixture
def simulated(launches):
    if launches is None:
        pytest.skip("needs --card: test_simulated.py runs it")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    from seqrec.kernels import use_backend

    if request.param == "triton":
        pytest.importorskip("triton")
    with use_backend(request.param):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request, backend):
    if request.param == torch.bfloat16 and backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("Triton's interpreter has no bfloat16: test_simulated.py runs it")
    return request.param


@pytest.fixture
def poisoned_buffers(monkeypatch):
    """New buffers hold NaN or an out-of-range index, which exposes any element that is left unwritten."""

    def wrap_allocator(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.dtype.is_floating_point or tensor.dtype in (torch.int32, torch.int64):
                tensor.detach().fill_(torch.nan if tensor.is_floating_point() else 2**30)
            return tensor

        return allocate_poisoned

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, wrap_allocator(getattr(owner, name)))
