"""Backend selection."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from oracles import DEVICE

from seqrec.kernels import flash_causal_attn, use_backend
from seqrec.kernels.common import arithmetic
from seqrec.kernels.common.backend import get_current_backend

# A mocked GPU, for which Triton tries to build its driver, as in a container with no C compiler.
NO_COMPILER = """
import contextlib, triton
from triton.backends.nvidia import driver
from seqrec.kernels.common import backend
from seqrec.kernels.common import devices
driver.CudaDriver.is_active = staticmethod(lambda: True)
driver.library_dirs = list
torch.cuda.get_device_capability = lambda device: (9, 0)
devices.get_device_info = lambda device: devices.DeviceInfo("H100", "sm_90", 132)
gpu = torch.device("cuda")
print([backend.runs_on_triton(gpu, torch.bfloat16) for _ in range(3)])
with use_backend("triton"):
    backend.runs_on_triton(gpu, torch.bfloat16)
"""


def run_python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    code = f"import torch\nfrom seqrec.kernels import *\n{code}"
    return subprocess.run([sys.executable, "-c", code], env=environment | variables, capture_output=True, text=True)


@pytest.mark.parametrize("programs, steps", [(48, 27), (200, 7813), (1, 1), (0, 0), (5, 0), (3000, 40), (27, 48)])
def test_split_loop_covers_all_steps_in_full_waves(programs, steps, monkeypatch):
    launch = pytest.importorskip("seqrec.kernels.common.launch")
    monkeypatch.setattr(
        launch.devices, "get_device_info", lambda device: launch.devices.DeviceInfo("H100", "sm_90", 132)
    )
    splits, steps_per_split = launch.split_loop_by_waves(programs, steps, launch.Tiles(128, 128, 8, 3), None)
    assert (splits - 1) * steps_per_split < max(steps, 1) <= splits * steps_per_split
    assert not 132 < programs * splits < 200


def test_triton_backend_reports_unavailable_reason():
    pytest.importorskip("triton")
    result = run_python("with use_backend('triton'): flash_causal_attn(*[torch.ones(1, 1, 2, 8)] * 3)")
    assert "the tensors are on cpu" in result.stderr
    with use_backend("triton"), pytest.raises(RuntimeError, match="not float64"):
        flash_causal_attn(*[torch.ones(1, 1, 2, 8, dtype=torch.float64, device=DEVICE)] * 3)


def test_auto_backend_falls_back_and_warns_once_without_c_compiler(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("CC", raising=False)
    result = run_python(NO_COMPILER, PATH=str(tmp_path), TRITON_CACHE_DIR=str(tmp_path))
    assert result.stdout == "[False, False, False]\n"
    assert result.stderr.count("UserWarning: seqrec falls back to its slower PyTorch backend") == 1
    assert "the triton backend cannot run" in result.stderr and "Failed to find C compiler" in result.stderr


def test_backend_contexts_close_in_any_order():
    first = use_backend("torch")
    second = use_backend("triton")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert get_current_backend() == "triton"
    second.__exit__(None, None, None)
    assert get_current_backend() == "auto"


def test_backend_is_per_thread_and_defaults_to_newest_context():
    entered = threading.Event()
    resumed = threading.Event()
    backends = []

    def record_backends():
        backends.append(get_current_backend())
        with use_backend("triton"):
            entered.set()
            resumed.wait()
            backends.append(get_current_backend())

    with use_backend("torch"):
        thread = threading.Thread(target=record_backends)
        thread.start()
        entered.wait()
        backends.append(get_current_backend())
    resumed.set()
    thread.join()
    assert [*backends, get_current_backend()] == ["torch", "torch", "triton", "auto"]


def test_compiled_code_follows_backend():
    pytest.importorskip("triton")
    torch.compiler.reset()
    triton_flags = []

    def record_graph(graph, inputs):
        triton_flags.extend(node.args[-1] for node in graph.graph.nodes if "seqrec" in str(node.target))
        return graph

    compiled = torch.compile(flash_causal_attn, fullgraph=True, backend=record_graph)
    q = torch.ones(1, 1, 2, 16, device=DEVICE)
    for name in ("torch", "triton"):
        with use_backend(name):
            compiled(q, q, q)
    assert triton_flags == [False, True]


@pytest.mark.parametrize("private_call", ["unchanged", "removed", "changed"])
def test_matmul_works_without_private_onednn_call(private_call, monkeypatch):
    replacements = {
        "removed": lambda *_: torch.ops.mkldnn.no_such_op,
        "changed": lambda left, right, *_: right @ left.T,
    }
    monkeypatch.setattr(arithmetic, "has_onednn_matmul", arithmetic.has_onednn_matmul.__wrapped__)
    if private_call in replacements:
        monkeypatch.setattr(arithmetic, "_matmul_on_onednn", replacements[private_call])
    assert arithmetic.has_onednn_matmul() == (arithmetic._ONEDNN_IS_FASTER and private_call not in replacements)
    left = torch.randn(300, 50)
    right = torch.randn(400, 50)
    for x, y in ((left, right), (left.T.contiguous().T, right.T.contiguous().T)):
        torch.testing.assert_close(arithmetic.matmul_rows(x, y), (x.double() @ y.double().T).float(), rtol=0, atol=1e-4)
    left = torch.randn(2, 128, 64)
    right = torch.randn(2, 640, 64).mT
    out = torch.zeros(2, 200, 640)
    arithmetic.matmul_batched(left, right, 0.5, out=out[:, :128])
    torch.testing.assert_close(out[:, :128], (left.double() @ right.double() / 2).float(), rtol=0, atol=1e-4)
