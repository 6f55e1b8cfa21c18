"""seqrec check"""

from argparse import Namespace
from functools import partial

import torch

from ..check.parity import TOLERANCE, compute_max_error, compute_results
from ..check.timing import measure_median_seconds
from ..check.tuning import tune_tiles
from ..check.workloads import Workload, WorkloadSizes, generate_workloads
from ..errors import SeqrecError
from ..kernels.common import devices
from ..kernels.common.backend import find_unavailable_reason, runs_on_triton
from ..kernels.common.tiles import get_tuned_tiles_path
from ..runtime.hardware import check_backend, choose_device, has_fast_bfloat16, use_backend_setting
from ..runtime.output import escape_text, show_table

_GPU_SIZES = WorkloadSizes(
    history_count=128, max_length=200, dim=128, head_count=2, item_count=12_101, negative_count=64
)
_CPU_SIZES = WorkloadSizes(history_count=32, max_length=200, dim=64, head_count=2, item_count=3416, negative_count=64)


def run(arguments: Namespace) -> None:
    device = choose_device(arguments.settings.get("device", "auto"))
    backend = arguments.settings.get("backend", "auto")
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu and has_fast_bfloat16(device) else torch.float32
    check_backend(backend, device, dtype)
    with use_backend_setting(backend), torch.cuda.device(device if on_gpu else -1):
        on_triton = runs_on_triton(device, dtype)
        _print_device(device, dtype, on_triton)
        if arguments.tune and on_triton and on_gpu:
            _tune_and_print(device)
        elif arguments.tune:
            print("There is nothing to tune: only the Triton kernels on a GPU have tiles.")
        make_workloads = partial(generate_workloads, _GPU_SIZES if on_gpu else _CPU_SIZES, device, dtype)
        # Native PyTorch draws different dropout masks, so the comparison with it uses no dropout.
        pairs = zip(make_workloads(dropout_p=0.2 if on_triton else 0.0), make_workloads(dropout_p=0.2), strict=True)
        rows = [_check_workload(checked, timed, on_triton) for checked, timed in pairs]
    reference = "the PyTorch backend" if on_triton else "native PyTorch"
    show_table(rows, f"Relative error against {reference}, and eager time, forward plus backward:")
    if failed := [str(row["op"]) for row in rows if row["result"] != "ok"]:
        raise SeqrecError(f"These ops failed the check: {'; '.join(failed)}." + " Use backend 'torch'." * on_triton)


def _print_device(device: torch.device, dtype: torch.dtype, on_triton: bool) -> None:
    device_info = devices.get_device_info(device)
    on_gpu = device.type == "cuda"
    details = f"{device_info.name} ({device_info.architecture})" if on_gpu else f"{torch.get_num_threads()} threads"
    reason = find_unavailable_reason(device, dtype) if on_gpu else "the kernels need a GPU"
    backend = "Triton kernels" if on_triton else "PyTorch" + (f", because {reason}" if reason else "")
    print(escape_text(f"Device: {device}, {details}; torch {torch.__version__}; {str(dtype).removeprefix('torch.')}"))
    print(escape_text(f"Backend: {backend}"), flush=True)


def _tune_and_print(device: torch.device) -> None:
    for key, tiles, speedup in tune_tiles(device):
        print(f"{key}: {list(tiles)}, " + ("as shipped" if speedup == 1 else f"{speedup:.2f}x as fast"), flush=True)
    path = get_tuned_tiles_path(devices.get_device_info(device))
    print(escape_text(f"Saved the tile configs to {path}. Delete that file to restore the shipped ones."))


def _check_workload(checked: Workload, timed: Workload, on_triton: bool) -> dict[str, object]:
    row: dict[str, object] = {"op": checked.name, "error": "", "ms": "", "native ms": "", "speedup": ""}
    try:
        expected = compute_results("torch", checked, checked.op if on_triton else checked.baseline)
        error = compute_max_error(checked, "triton" if on_triton else "torch", expected)
    except Exception as exception:  # a toolchain can raise anything, and the remaining ops must still be checked
        return row | {"result": f"{type(exception).__name__}: {str(exception).strip()[-200:]}"}
    device = timed.inputs[0].device
    op_seconds = measure_median_seconds(partial(timed.run, timed.op), device, min_seconds=0.2)
    baseline_seconds = measure_median_seconds(partial(timed.run, timed.baseline), device, min_seconds=0.2)
    return row | {
        "error": f"{error:.1e}",
        "ms": f"{op_seconds * 1e3:.3g}",
        "native ms": f"{baseline_seconds * 1e3:.3g}",
        "speedup": f"{baseline_seconds / op_seconds:.2f}x",
        "result": "ok" if error < TOLERANCE[checked.inputs[0].dtype] else "MISMATCH",
    }
