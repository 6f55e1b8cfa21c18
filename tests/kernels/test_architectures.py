"""Compiles for several GPU architectures. `pytest --slow` runs these through `test_simulated.py`."""

import pytest
import torch

pytest.importorskip("triton")
from benchmarks.tools import kernel_calls
from benchmarks.tools.machine_code import MachineCode, compile_matmul_kernels

pytestmark = pytest.mark.usefixtures("simulated")


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90", "sm_100"])
def test_widest_tiles_fit_without_redundant_matmuls(architecture):
    """sm_89 has the least shared memory, and the tiles of every NVIDIA architecture without an entry in tiles.json."""
    for call, dims in (
        (kernel_calls.run_padded_attention, (128,)),  # at 256 it has the tiles of the biased call
        (kernel_calls.run_biased_attention, (128, 256)),
        (kernel_calls.run_masked_softmax, (128, 256, 512, 768)),
        (kernel_calls.run_ranking, (128, 256)),
        (kernel_calls.run_linear, (256,)),
        (kernel_calls.run_block, (128,)),
    ):
        for launch in (
            launch for dim in dims for launch in compile_matmul_kernels(architecture, call, dim, torch.bfloat16)
        ):
            assert MachineCode(launch).tensor_core_work_ratio == 1, (launch.name, launch.constants)


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90"])
def test_widest_float32_tiles_fit(architecture):
    for call, dim in (
        (kernel_calls.run_padded_attention, 256),
        (kernel_calls.run_masked_softmax, 512),
        (kernel_calls.run_ranking, 128),
        (kernel_calls.run_linear, 256),
    ):
        for launch in compile_matmul_kernels(architecture, call, dim, torch.float32):
            assert ("mma" in launch.kernel.asm["ptx"]) == (call in (kernel_calls.run_ranking, kernel_calls.run_linear))


@pytest.fixture
def tf32_allowed():
    # monkeypatch would undo this with delattr, which torch's settings object lacks.
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    yield
    matmul.fp32_precision = before


@pytest.mark.parametrize("architecture", ["sm_90", "gfx90a", "gfx942"])
def test_tf32_is_used_where_allowed_and_compiles(architecture, tf32_allowed):
    launches = [
        x
        for call in (kernel_calls.run_ranking, kernel_calls.run_full_softmax)
        for x in compile_matmul_kernels(architecture, call, 64, torch.float32)
    ]
    assert {launch.constants["PRECISION"] for launch in launches} == (
        {"tf32"} if architecture == "sm_90" else {"ieee", "bf16x6"}
    )
