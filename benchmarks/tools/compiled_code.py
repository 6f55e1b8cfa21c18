"""Summarizes each kernel's hot loop as compiled for a GPU. Needs no GPU.

python -m benchmarks.tools.compiled_code [--architectures sm_90] [--dims 32 64 128] [--only NAME]
"""

import argparse
from itertools import product

import torch

from seqrec.runtime.output import show_table
from tests.simulator import Launch

from .kernel_calls import ATTENTION_CALLS, MATMUL_CALLS
from .machine_code import MachineCode, compile_matmul_kernels, count_instructions


def summarize_launch(launch: Launch, is_16_bit: bool) -> dict[str, object]:
    """Return the statistics of the first loop, which is the unmasked one."""
    code = MachineCode(launch)
    loop = code.loops[0]
    constants = launch.constants
    # Otherwise the loop computes only a partial sum of each score.
    has_whole_rows = "DIM" in constants and constants["DIM"] <= constants["BLOCK_D"]
    return {
        "kernel": launch.name,
        "tile": f"{launch.constants['BLOCK_M']}x{launch.constants['BLOCK_N']}, {code.warp_count} warps",
        "registers": code.resources["REG"],
        "spilled": code.resources["STACK"],
        "spills in the loop": count_instructions(loop, "LDL", "STL"),
        "shared KB": code.shared_bytes // 1024,
        "tensor cores": next((name for name in ("UTCHMMA", "HGMMA", "HMMA") if count_instructions(loop, name)), "no"),
        "work ratio": f"{code.tensor_core_work_ratio:.2f}" if is_16_bit else "",
        "serialized": "yes" if code.is_serialized else "no",
        "16-byte loads": count_instructions(loop, "LDG", containing=".128"),
        "other loads": count_instructions(loop, "LDG.", "LDGSTS") - count_instructions(loop, "LDG", containing=".128"),
        "instructions per score": f"{code.count_instructions_per_score(loop):.1f}" if has_whole_rows else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", default=["sm_90"])
    parser.add_argument("--dims", type=int, nargs="+", default=[64])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--only", default="", help="only the calls whose name contains this text")
    arguments = parser.parse_args()
    rows = []
    dtype = getattr(torch, arguments.dtype)
    for architecture, call, dim in product(arguments.architectures, MATMUL_CALLS, arguments.dims):
        if arguments.only in call.__name__ and (dim <= 256 or call not in ATTENTION_CALLS):
            labels = {"architecture": architecture, "call": call.__name__.removeprefix("run_"), "dim": dim}
            rows += [
                labels | summarize_launch(launch, dtype.itemsize == 2)
                for launch in compile_matmul_kernels(architecture, call, dim, dtype)
            ]
    show_table(rows)


if __name__ == "__main__":
    main()
