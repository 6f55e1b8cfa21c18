import errno
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from logs import SMALL_SETTINGS, make_cyclic_log, make_recommender, write_histories
from torch.testing import assert_close

from seqrec import Recommender, SeqrecError
from seqrec.storage import checkpointer, run_directory
from seqrec.training.step import TrainingStep


def inject_at_step(monkeypatch, step_number, action):
    calls = []
    original = TrainingStep.__call__

    def run_step(self, *args):
        calls.append(1)
        if len(calls) == step_number:
            action(self)
        original(self, *args)

    monkeypatch.setattr(TrainingStep, "__call__", run_step)


def raise_keyboard_interrupt(_):
    raise KeyboardInterrupt


def make_cpu_recommender(model="sasrec", **settings):
    return make_recommender(model, **{"epochs": 3, "device": "cpu"} | settings)


def assert_same_run(actual, expected):
    assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert actual.metrics["test"] == expected.metrics["test"]
    assert [line["loss"] for line in actual.history] == [line["loss"] for line in expected.history]


@pytest.mark.parametrize(
    "model, settings, step",
    [
        ("sasrec", {}, 2),
        ("sasrec", {}, 10),
        ("sasrec", {}, 14),
        ("sasrec", {"patience": 0}, 19),  # so that the refit has a second epoch
        ("sasrec", {"loss": "bce", "update": "rows"}, 7),
        ("bert4rec", {}, 7),
        ("cadirec", {}, 7),
    ],
    ids=str,
)
def test_resume_after_ctrl_c_in_training_or_refit(model, settings, step, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_at_step(patch, step, raise_keyboard_interrupt)
        make_cpu_recommender(model, **settings).fit(make_cyclic_log(), out=tmp_path)
    resumed = make_cpu_recommender(model, **settings).fit(make_cyclic_log(), out=tmp_path, resume=True)
    assert_same_run(resumed, make_cpu_recommender(model, **settings).fit(make_cyclic_log()))


@pytest.mark.parametrize(
    "interval, max_bytes, expected_epochs", [(0.0, 2**28, [1, 2, 3]), (1e9, 2**28, [1, 3]), (1e9, 100, [1, 2, 3])]
)
def test_state_is_written_by_elapsed_time_and_at_the_end(interval, max_bytes, expected_epochs, tmp_path, monkeypatch):
    written_epochs = []
    save_state = run_directory.RunDirectory.save_state

    def record_write(self, record_json, tensors):
        written_epochs.append(len(json.loads(record_json)["history"]))
        save_state(self, record_json, tensors)

    monkeypatch.setattr(checkpointer, "WRITE_INTERVAL_SECONDS", interval)
    monkeypatch.setattr(checkpointer, "MAX_PENDING_BYTES", max_bytes)
    monkeypatch.setattr(run_directory.RunDirectory, "save_state", record_write)
    make_cpu_recommender(patience=0).fit(make_cyclic_log(), out=tmp_path, refit=False)
    assert written_epochs == expected_epochs


def test_ctrl_c_writes_last_finished_epoch(tmp_path, monkeypatch):
    """The interrupted epoch has already changed the weights, so the state must be a copy from before it."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_at_step(patch, 11, raise_keyboard_interrupt)
        make_cpu_recommender().fit(make_cyclic_log(), out=tmp_path / "interrupted", refit=False)
    make_cpu_recommender(epochs=2).fit(make_cyclic_log(), out=tmp_path / "finished", refit=False)
    interrupted, finished = (run_directory.RunDirectory(tmp_path / name) for name in ("interrupted", "finished"))
    assert len(interrupted.read_record()["history"]) == 2
    assert_close(interrupted.read_tensors(), finished.read_tensors(), rtol=0, atol=0)


def test_metrics_report_seconds_per_phase(tmp_path):
    started = time.perf_counter()
    make_cpu_recommender().fit(make_cyclic_log(), out=tmp_path)
    elapsed = time.perf_counter() - started
    phases = json.loads((tmp_path / "metrics.json").read_text())["phase_seconds"]
    assert " ".join(phases) == "read prepare compile check_kernels train validate checkpoint evaluate refit"
    assert min(phases.values()) > 0 and sum(phases.values()) < elapsed


def test_resume_after_full_disk(tmp_path, monkeypatch):
    def raise_disk_full(tensors, path, metadata):
        path.write_bytes(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SeqrecError, match="No space left"):
        inject_at_step(patch, 6, lambda _: patch.setattr(run_directory, "save_file", raise_disk_full))
        make_cpu_recommender().fit(make_cyclic_log(), out=tmp_path)
    assert [path.name for path in (tmp_path / "resume").iterdir()] == ["state.safetensors"]
    assert_same_run(
        make_cpu_recommender().fit(make_cyclic_log(), out=tmp_path, resume=True),
        make_cpu_recommender().fit(make_cyclic_log()),
    )


def test_resume_after_sigkill(tmp_path):
    data = write_histories(tmp_path / "log.txt", make_cyclic_log())
    settings = SMALL_SETTINGS | {"epochs": 30, "patience": 0, "precision": "float32", "device": "cpu"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    code = f"import torch; torch.set_num_threads({torch.get_num_threads()}); import seqrec.__main__"
    command = [sys.executable, "-c", code, "train", data, "--out", tmp_path / "run", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as process:
        next(line for line in process.stderr if line.startswith("epoch 2"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = Recommender().fit(data, out=tmp_path / "run", resume=True, refit=False)
    assert_same_run(resumed, Recommender(**settings).fit(data, refit=False))


def test_resume_extends_finished_run(tmp_path):
    make_cpu_recommender(epochs=2).fit(make_cyclic_log(), out=tmp_path, refit=False)
    assert_same_run(
        make_cpu_recommender().fit(make_cyclic_log(), out=tmp_path, refit=False, resume=True),
        make_cpu_recommender().fit(make_cyclic_log(), refit=False),
    )


def test_non_finite_loss_stops_and_keeps_last_valid_state(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SeqrecError, match="not finite in epoch 2"):
        inject_at_step(patch, 6, lambda step: step.model.items.data.fill_(torch.nan))
        make_cpu_recommender().fit(make_cyclic_log(), out=tmp_path)
    assert [json.loads(line)["epoch"] for line in (tmp_path / "history.jsonl").read_text().splitlines()] == [1]
    assert_same_run(
        make_cpu_recommender().fit(make_cyclic_log(), out=tmp_path, resume=True),
        make_cpu_recommender().fit(make_cyclic_log()),
    )


def test_rejected_calls_leave_run_unchanged(tmp_path):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    recommender = make_cpu_recommender().fit(make_cyclic_log(), out=tmp_path, refit=False)
    before = read_files()
    for message, action in {
        "already holds a run": lambda: make_cpu_recommender().fit(make_cyclic_log(), out=tmp_path),
        "overwrite=True": lambda: recommender.save(tmp_path),
        "other data": lambda: make_cpu_recommender().fit(make_cyclic_log(seed=1), out=tmp_path, resume=True),
        "dim 32: the run was started with 16": lambda: make_cpu_recommender(dim=32).fit(
            make_cyclic_log(), out=tmp_path, resume=True
        ),
        "model 'cadirec'": lambda: make_cpu_recommender("cadirec").fit(make_cyclic_log(), out=tmp_path, resume=True),
        "must divide": lambda: make_cpu_recommender(heads=3).fit(make_cyclic_log(), out=tmp_path, overwrite=True),
    }.items():
        with pytest.raises(SeqrecError, match=message):
            action()
    assert read_files() == before
    make_cpu_recommender(dim=8).fit(make_cyclic_log(), out=tmp_path, overwrite=True)
    assert Recommender.load(tmp_path).settings.dim == 8
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_resume_reports_damaged_state(tmp_path):
    make_cpu_recommender(epochs=1).fit(make_cyclic_log(), out=tmp_path, refit=False)
    state = tmp_path / "resume" / "state.safetensors"
    state.write_bytes(state.read_bytes()[:-100])
    with pytest.raises(SeqrecError, match=r"resume state .* is damaged"):
        make_cpu_recommender().fit(make_cyclic_log(), out=tmp_path, resume=True)
