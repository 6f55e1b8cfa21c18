"""Concurrent runs, saves, loads and requests."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from logs import make_cyclic_log, make_recommender, write_histories
from torch.testing import assert_close

from examples.gru import GRU4Rec
from seqrec import Recommender, SeqrecError
from seqrec.cli.main import main
from seqrec.kernels.common.backend import get_current_backend
from seqrec.models import MODELS
from seqrec.pipeline.fit import TrainingRun
from seqrec.storage import bundle
from seqrec.training.step import TrainingStep

LOG = make_cyclic_log()


@pytest.fixture(scope="module")
def two_models():
    return [make_recommender(dim=8 * epochs, epochs=epochs, device="cpu").fit(LOG, refit=False) for epochs in (1, 2)]


def run_concurrently(*actions):
    with ThreadPoolExecutor(len(actions)) as pool:
        return [future.result() for future in [pool.submit(action) for action in actions]]


def add_post_call_hook(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (original(*args), action())[0])


def assert_reports_match_model(directory):
    recommender = Recommender.load(directory)
    if (directory / "metrics.json").exists():
        assert json.loads((directory / "metrics.json").read_text())["settings"]["dim"] == recommender.settings.dim
    if (directory / "history.jsonl").exists():
        assert list(map(json.loads, (directory / "history.jsonl").read_text().splitlines())) == recommender.history
    return recommender


def test_concurrent_commands_get_separate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["train", write_histories(tmp_path / "log.txt", LOG), "--epochs=1"]
    with monkeypatch.context() as patch:
        add_post_call_hook(patch, TrainingRun, "__init__", threading.Barrier(2, timeout=60).wait)
        assert run_concurrently(lambda: main([*command, "--dim=8"]), lambda: main([*command, "--dim=16"])) == [0, 0]
    assert {Recommender.load(directory).settings.dim for directory in Path("runs").iterdir()} == {8, 16}
    assert [main([*command, *options]) for options in (["--heads=7"], ["--epochs=2", "--resume"])] == [2, 0]
    epochs = {directory.name: len(Recommender.load(directory).history) for directory in Path("runs").iterdir()}
    assert epochs == {"log-sasrec": 1, "log-sasrec-2": 2}


def test_run_locks_directory_against_other_writers(two_models, tmp_path, monkeypatch):
    def assert_writers_rejected():
        for action in (
            lambda: make_recommender().fit(LOG, out=tmp_path),
            lambda: make_recommender().fit(LOG, out=tmp_path, resume=True),
            lambda: make_recommender().fit(LOG, out=tmp_path, overwrite=True),
            lambda: two_models[0].save(tmp_path, overwrite=True),
        ):
            with pytest.raises(SeqrecError, match="Another run is writing"):
                action()

    add_post_call_hook(monkeypatch, TrainingRun, "_save_state", assert_writers_rejected)
    make_recommender(epochs=1).fit(LOG, out=tmp_path, refit=False)
    two_models[0].save(tmp_path, overwrite=True)
    assert not (tmp_path / "resume" / "state.safetensors").exists()


def test_concurrent_saves_leave_one_complete_model(two_models, tmp_path, monkeypatch):
    monkeypatch.setattr("seqrec.storage.run_directory.draw_curves", lambda *args: args[2].touch())
    for _ in range(10):
        run_concurrently(*(lambda model=model: model.save(tmp_path, overwrite=True) for model in two_models))
        assert_reports_match_model(tmp_path)
        assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_load_during_save_returns_new_model(two_models, tmp_path, monkeypatch):
    two_models[0].save(tmp_path)
    saves = iter(two_models[1:])
    add_post_call_hook(
        monkeypatch, bundle, "check_format_version", lambda: [model.save(tmp_path, overwrite=True) for model in saves]
    )
    assert Recommender.load(tmp_path).settings.dim == 16


def test_overwrite_keeps_reports_consistent_at_every_rename(two_models, tmp_path, monkeypatch):
    two_models[0].save(tmp_path)
    stale_file = tmp_path / ".model.json.0123abcd.partial"
    stale_file.touch()
    dims = []
    add_post_call_hook(
        monkeypatch, Path, "replace", lambda: dims.append(assert_reports_match_model(tmp_path).settings.dim)
    )
    make_recommender(dim=16).fit(LOG, out=tmp_path, overwrite=True)
    assert (dims[0], dims[-1]) == (8, 16)
    assert not stale_file.exists() and [path.name for path in (tmp_path / "resume").iterdir()] == ["state.safetensors"]


def test_failed_save_leaves_previous_run_intact(two_models, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    two_models[0].save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(bundle, "save_file", raise_disk_full)
    with pytest.raises(SeqrecError, match="No space left"):
        two_models[1].save(tmp_path, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_recommend_is_thread_safe(two_models, tmp_path):
    two_models[1].save(tmp_path)
    recommender = Recommender.load(tmp_path, device="cpu", backend="torch")
    expected = recommender.recommend(LOG)
    results = run_concurrently(*[lambda: [recommender.recommend(LOG) for _ in range(10)]] * 4)
    assert all(table.equals(expected) for tables in results for table in tables)
    assert get_current_backend() == "auto"


def train_seeded_weights(seed=0):
    return make_recommender(device="cpu", seed=seed).fit(LOG, refit=False).model.state_dict()


@pytest.mark.parametrize("model", [*MODELS, GRU4Rec])
def test_load_does_not_consume_global_generator(model, tmp_path, monkeypatch):
    make_recommender(model, epochs=1).fit(LOG, refit=False).save(tmp_path)
    model_class = MODELS.get(model, model)
    before = torch.get_rng_state()
    state_changes = []
    add_post_call_hook(
        monkeypatch,
        model_class,
        "add_layers",
        lambda: state_changes.append(not torch.equal(torch.get_rng_state(), before)),
    )
    Recommender.load(tmp_path, model=model)
    assert state_changes == [False] and torch.equal(torch.get_rng_state(), before)


def test_load_does_not_block_on_training(two_models, tmp_path, monkeypatch):
    two_models[0].save(tmp_path)
    expected = train_seeded_weights()
    with ThreadPoolExecutor(1) as pool:
        add_post_call_hook(
            monkeypatch, TrainingStep, "__call__", lambda: pool.submit(Recommender.load, tmp_path).result(60)
        )
        assert_close(train_seeded_weights(), expected, rtol=0, atol=0)


def test_concurrent_seeded_runs_are_deterministic():
    expected = [train_seeded_weights(0), train_seeded_weights(1)]
    assert_close(
        run_concurrently(lambda: train_seeded_weights(0), lambda: train_seeded_weights(1)), expected, rtol=0, atol=0
    )
