"""Reads the machine code that a kernel was compiled to. Needs no GPU."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
import triton

from seqrec.kernels import use_backend
from tests.simulator import Launch, simulate_device

_INSTRUCTION_PATTERN = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)(.*?);", re.MULTILINE)
_TENSOR_CORE_OPCODES = ("HMMA", "HGMMA", "UTCHMMA")


@contextmanager
def compile_only(architecture: str) -> Iterator[list[Launch]]:
    """Make ops on CPU tensors compile and record their launches without running them. Their results are undefined."""
    with simulate_device(architecture, run=False) as launches, use_backend("triton"):
        yield launches


def compile_matmul_kernels(architecture: str, call: Callable[..., None], dim: int, dtype: torch.dtype) -> list[Launch]:
    """Return the launches of `call` that contain matmuls. Raises if one exceeds the architecture's shared memory."""
    with compile_only(architecture) as launches:
        call(dim, dtype)
    return [
        launch
        for launch in launches
        if "PRECISION" in launch.constants or launch.name.startswith(("block", "weight_grads"))
    ]


def count_instructions(instructions: Counter[str], *prefixes: str, containing: str = "") -> int:
    return sum(total for name, total in instructions.items() if name.startswith(prefixes) and containing in name)


def _count_common_path(code: list[tuple], jumps: list[tuple[int, int]], start: int, end: int) -> Counter[str]:
    skipped = set()
    for destination, address in jumps:
        branch = [x for x in code if start <= address < x[0] < destination <= end]
        if not any(name.startswith(_TENSOR_CORE_OPCODES) for _, name, _ in branch):
            skipped.update(branch)
    return Counter(x[1] for x in code if start <= x[0] <= end and x not in skipped)


class MachineCode:
    def __init__(self, launch: Launch) -> None:
        self.kernel = launch.kernel
        self.constants = launch.constants
        self.warp_count = launch.kernel.metadata.num_warps
        self.shared_bytes = launch.kernel.metadata.shared

    def _run_cuobjdump(self, flag: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @cached_property
    def resources(self) -> dict[str, int]:
        """REG is registers per thread. STACK is spilled bytes."""
        return {name: int(size) for name, size in re.findall(r"(REG|STACK):(\d+)", self._run_cuobjdump("-res-usage"))}

    @cached_property
    def loops(self) -> list[Counter[str]]:
        """The instructions of each innermost loop that contains matmuls, in address order.

        A conditional branch without a matmul is excluded.
        """
        code = [
            (int(address, 16), name, operands)
            for address, name, operands in _INSTRUCTION_PATTERN.findall(self._run_cuobjdump("-sass"))
        ]
        jumps = [(int(operands.split()[-1], 16), address) for address, name, operands in code if name.startswith("BRA")]
        # A wait that has been moved past the end of the code jumps back too.
        exit_address = max(address for address, name, _ in code if name == "EXIT")
        bodies = {(start, end): Counter(x[1] for x in code if start <= x[0] <= end) for start, end in jumps}
        spans = [
            span
            for span, body in bodies.items()
            if span[1] < exit_address and count_instructions(body, *_TENSOR_CORE_OPCODES, "FFMA") > 0
        ]
        spans = [span for span in spans if count_instructions(bodies[span], *_TENSOR_CORE_OPCODES)] or spans
        innermost = [a for a in spans if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in spans)]
        return [_count_common_path(code, jumps, *span) for span in innermost]

    @property
    def is_serialized(self) -> bool:
        """Whether ptxas made each of Hopper's matrix instructions wait for the previous one."""
        return any(
            count_instructions(loop, "WARPGROUP.DEPBAR") == count_instructions(loop, "HGMMA") > 4 for loop in self.loops
        )

    def count_instructions_per_score(self, loop: Counter[str]) -> float:
        return loop.total() * 32 * self.warp_count / (self.constants["BLOCK_M"] * self.constants["BLOCK_N"])

    @property
    def tensor_core_work_ratio(self) -> float:
        """Multiply-adds issued to the tensor cores divided by those that the kernel's 16-bit matmuls require.

        Where a tile has too few rows for its warps, several of them compute the same ones. Both sides count the whole
        kernel: the matmuls in Triton's last intermediate representation, and the instructions in the PTX.
        """
        ir = self.kernel.asm["ttgir"]
        ptx = self.kernel.asm["ptx"]
        matmuls = re.findall(r"(?:tt\.dot|warp_group_dot|tc_gen5_mma) .*? : \S*?<(\d+)x(\d+)x.*?<\d+x(\d+)x", ir)
        required = sum(int(m) * int(k) * int(n) for m, k, n in matmuls)
        issuers = {"mma.sync.aligned": self.warp_count, "wgmma.mma_async.sync.aligned": self.warp_count // 4}
        issued = sum(
            issuers[name] * int(m) * int(n) * int(k)
            for name, m, n, k in re.findall(
                r"\b(mma\.sync\.aligned|wgmma\.mma_async\.sync\.aligned)\.m(\d+)n(\d+)k(\d+)", ptx
            )
        )
        # One thread issues each Blackwell instruction, whose shape is in a descriptor.
        for register, preceding_ptx in (
            (x[1], ptx[: x.start()]) for x in re.finditer(r"tcgen05\.mma\S+ .*, (%r\d+), %p\d+;", ptx)
        ):
            descriptor = int(re.findall(rf"mov\.b32\s+{register}, (\d+);", preceding_ptx)[-1])
            issued += (descriptor >> 24 & 31) * 16 * (descriptor >> 17 & 63) * 8 * 16
        return issued / required
