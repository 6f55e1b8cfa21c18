"""Counts of the Triton backend that need no GPU. Each is reported with its target; a missed target does not fail."""

import pytest
import torch

pytest.importorskip("triton")
from seqrec.kernels.common.backend import INTERPRETED

from ..conftest import COUNT_ROWS
from . import kernel_calls as calls
from .host_time import measure_host_times
from .machine_code import MachineCode, compile_matmul_kernels, count_instructions
from .step_launches import count_step_launches

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")


@pytest.fixture
def report_count(request):
    def add_row(metric, case, value, target, unit=""):
        assert value > 0
        row = {"count": metric, "case": case, "value": f"{value:.3g}{unit}", "target": f"{target:.3g}{unit}"}
        request.config.stash[COUNT_ROWS].append(row | {"status": "" if value <= target else "missed"})

    return add_row


@pytest.fixture
def report_instructions(report_count):
    def add_row(case, code, target, loop_index=0):
        report_count("instructions per score", case, code.count_instructions_per_score(code.loops[loop_index]), target)

    return add_row


def compile_call(architecture, call, dim, dtype=torch.bfloat16):
    return [MachineCode(launch) for launch in compile_matmul_kernels(architecture, call, dim, dtype)]


@pytest.mark.parametrize(
    "model, dataset, variant, target",
    [
        ("sasrec", "ml-1m", "", 35),
        ("sasrec", "beauty", "", 35),
        ("cadirec", "beauty", "", 150),
        ("sasrec", "ml-1m", "timed", 50),
        ("hstu", "ml-1m", "", 50),
        ("sasrec", "ml-1m", "rows", 50),
    ],
)
def test_step_launch_count(model, dataset, variant, target, report_count):
    launches = count_step_launches(model, dataset, variant=variant)
    case = ", ".join(filter(None, (model, dataset, variant)))
    report_count("launches in a default step", case, launches.total(), target)


def test_step_launch_count_on_torch_backend(report_count):
    launches = count_step_launches("sasrec", "ml-1m", "torch")
    report_count("launches in a default step", "sasrec, ml-1m, PyTorch backend", launches.total(), 600)


def test_host_time_ratio(report_count):
    for name, seconds, baseline_seconds in measure_host_times():
        case = f"{name}: {seconds * 1e6:.0f} / {baseline_seconds * 1e6:.0f} µs"
        report_count("host time / native PyTorch's", case, seconds / baseline_seconds, 3, "x")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_tensor_core_work_ratio(architecture, options, report_count):
    selected_calls = [calls.run_packed_attention, calls.run_full_softmax, calls.run_ranking, calls.run_linear]
    if options.full:
        selected_calls += [calls.run_short_attention, calls.run_full_attention]
    dims = [128] if options.tiny else [32, 64, 128, 256]
    codes = (code for call in selected_calls for dim in dims for code in compile_call(architecture, call, dim))
    case = f"{architecture}, maximum over widths {', '.join(map(str, dims))}"
    report_count("tensor-core work / required", case, max(code.tensor_core_work_ratio for code in codes), 1.1, "x")


@pytest.mark.parametrize("dim, target", [(64, 5.5), (128, 7.5)])
def test_softmax_instruction_count(dim, target, report_instructions):
    for name, call, allowance in (
        ("large table", calls.run_large_softmax, 0),
        ("small table", calls.run_full_softmax, 0),
        ("small table, bias", calls.run_biased_softmax, 3),
        ("small table, exclude_bits", calls.run_excluding_softmax, 3),
        ("shared negatives", calls.run_shared_negatives, 3),
    ):
        for direction, code in zip(("forward", "backward"), compile_call("sm_90", call, dim)[-2:], strict=True):
            report_instructions(f"softmax {direction}, {name}, width {dim}, sm_90", code, target + allowance)


def test_softmax_instruction_count_on_sm_89(report_instructions):
    forward = compile_call("sm_89", calls.run_excluding_softmax, 128)[0]
    report_instructions("full softmax forward with exclude_bits, width 128, sm_89", forward, 25)


@pytest.mark.parametrize("dim", [64, 128])
def test_ranking_instruction_count(dim, report_instructions):
    for name, code in zip(
        ("top-k", "ranks"), compile_call("sm_90", calls.run_ranking, dim, torch.float32), strict=True
    ):
        assert count_instructions(code.loops[0], "HGMMA")
        # The ranks kernel may have a loop over the targets first.
        loop_index = 1 if name == "ranks" and len(code.loops) > 1 else 0
        report_instructions(f"float32 {name}, width {dim}, sm_90", code, 40, loop_index)


def test_relative_bias_instruction_count(report_instructions):
    for code, target in zip(compile_call("sm_90", calls.run_biased_attention, 64), (30, 40, 35), strict=True):
        report_instructions(f"{code.kernel.name.strip('_')} with both relative biases, sm_90", code, target)


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90"])
def test_attention_loop_size_at_unaligned_head_dim(architecture, report_count):
    codes_by_dim = (compile_call(architecture, calls.run_packed_attention, dim) for dim in (50, 64))
    for unaligned, aligned in zip(*codes_by_dim, strict=True):
        assert not count_instructions(unaligned.loops[0], "LDG", containing=".U16")
        spills = f"{unaligned.resources['STACK']} and {aligned.resources['STACK']} bytes spilled"
        case = f"{unaligned.kernel.name.strip('_')}, {architecture}: {spills}"
        ratio = unaligned.loops[0].total() / aligned.loops[0].total()
        report_count("loop size, head_dim 50 / 64", case, ratio, 1.05, "x")
