"""seqrec check"""

import json
import math

import pytest
import torch
from oracles import DEVICE, needs_gpu

from seqrec.check import tuning
from seqrec.check.workloads import WorkloadFactory, WorkloadSizes
from seqrec.cli import check
from seqrec.cli.main import main
from seqrec.kernels.common import devices, tiles
from seqrec.kernels.common.tiles import Tiles
from seqrec.kernels.layers import torch_impl
from seqrec.runtime.parity import compute_relative_error, run_on_backend

SMALL_SIZES = WorkloadSizes(history_count=3, max_length=12, dim=32, head_count=2, item_count=40, negative_count=5)


@pytest.fixture(autouse=True)
def small_workloads(monkeypatch, tmp_path):
    monkeypatch.setenv("SEQREC_CACHE", str(tmp_path))
    monkeypatch.setattr(check, "_CPU_SIZES", SMALL_SIZES)
    monkeypatch.setattr(check, "measure_median_seconds", lambda run, device, min_seconds: len(run()) * 1e-3)


def test_relative_error_handles_min_norm_zero_and_nan():
    expected = torch.tensor([3.0, 4.0])
    assert compute_relative_error(2 * expected, expected, min_norm=5.0) == 0.5
    assert compute_relative_error(0 * expected, 0 * expected) == 0
    assert math.isnan(compute_relative_error(expected, torch.nan * expected))


def test_run_on_backend_restores_random_state():
    sample = run_on_backend("torch", DEVICE, lambda: torch.rand(4, device=DEVICE))
    assert torch.equal(sample, torch.rand(4, device=DEVICE))


def test_check_passes_and_skips_tuning_on_cpu(capsys, tmp_path):
    assert main(["check", "--tune", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "Device: cpu" in out and "PyTorch, because" in out and "nothing to tune" in out
    assert out.count(" ok") == 14 and not any(tmp_path.iterdir())


@pytest.mark.parametrize("failure_mode", ["mismatch", "nan", "raises"])
def test_check_reports_failing_kernel(failure_mode, capsys, monkeypatch):
    pytest.importorskip("triton")
    from seqrec.kernels.layers.triton_impl import rotary

    def rotate(args, inputs, direction):
        assert failure_mode != "raises", "no such instruction"
        return torch_impl.rotate(
            args._replace(sin=args.sin * (0.9 if failure_mode == "mismatch" else torch.nan)), inputs, direction
        )

    monkeypatch.setattr(rotary, "rotate", rotate)
    assert main(["check", "--backend", "triton"]) == 2
    out, err = capsys.readouterr()
    # In float32 the block is composed of the layer ops, and in bfloat16 it has its own rotation.
    failed = ["rotary positions", *["transformer block"] * (DEVICE.type == "cpu")]
    assert out.count(" ok") == 14 - len(failed) and f"failed the check: {'; '.join(failed)}." in err


def test_tuning_saves_fastest_config_correct_in_all_variants(monkeypatch):
    pytest.importorskip("triton")
    device_info = devices.get_device_info(DEVICE)
    keys = ["linear_fwd_fp32/128", "linear_bwd_fp32/128"]
    table = tiles.load_tile_table(device_info)
    factory = WorkloadFactory(SMALL_SIZES, DEVICE, torch.float32)
    invalid = Tiles(24, 16, 4, 2)
    oversized = Tiles(32, 16, 2, 2)
    valid = Tiles(16, 16, 1, 2)

    def make_largest_workload():
        workload = factory.make_linear(32, 32)

        def run_op(*inputs):
            return workload.op(*inputs) * (2 if table[keys[0]] == oversized else 1)

        return workload._replace(op=run_op)

    trial = tuning.TuningTrial(
        keys, (invalid, oversized, valid), lambda: factory.make_linear(32, 16), make_largest_workload
    )
    monkeypatch.setattr(tuning, "generate_trials", lambda device: [trial])
    monkeypatch.setattr(
        tuning, "_measure_seconds", lambda workload: {invalid: 1, oversized: 2, valid: 3}.get(table[keys[0]], 6)
    )
    before = table.copy()
    try:
        results = list(tuning.tune_tiles(DEVICE))
    finally:
        table |= before
    assert results == [
        (keys[0], valid, 2.0),
        (keys[1], tiles.load_shipped_tiles(device_info.architecture)[keys[1]], 1.0),
    ]
    assert json.loads(tiles.get_tuned_tiles_path(device_info).read_text()) == {keys[0]: list(valid)}
    assert tiles.load_tile_table.__wrapped__(device_info)[keys[0]] == valid
    assert tiles.load_tile_table.__wrapped__(device_info._replace(name="another"))[keys[0]] != valid


def test_tuning_keys_exist_in_shipped_table():
    assert {key for trial in tuning.generate_trials(DEVICE) for key in trial.keys} <= tiles.load_shipped_tiles(
        "sm_80"
    ).keys()


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"scan/64": [64]}', '{"scan/64": [48, 64, 4, 2]}', '{"scan/64": [64, 64, "4", 2]}']
)
def test_tile_table_ignores_corrupt_file(text):
    pytest.importorskip("triton")
    device_info = devices.DeviceInfo("Some/Card 9", "sm_89", 10)
    tiles.get_tuned_tiles_path(device_info).parent.mkdir()
    tiles.get_tuned_tiles_path(device_info).write_text(text)
    with pytest.warns(UserWarning, match="seqrec check --tune"):
        assert tiles.load_tile_table.__wrapped__(device_info) == tiles.load_shipped_tiles("sm_89")


@needs_gpu
def test_tuning_times_graph_replays():
    assert (
        0
        < tuning._measure_seconds(WorkloadFactory(SMALL_SIZES, DEVICE, torch.bfloat16).make_full_softmax())
        < float("inf")
    )
