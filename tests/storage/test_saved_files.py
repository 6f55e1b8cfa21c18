"""A run's files on disk: permissions, interrupted writes, and damaged or unreadable models."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from logs import make_cyclic_log, make_recommender

from seqrec import Recommender, SeqrecError

UMASK = 0o027
OVERWRITE_SCRIPT = """
import sys
from pathlib import Path
from seqrec import Recommender
recommender = Recommender.load(sys.argv[1], device="cpu")
histories = {"known": [1, 2, 3], "new": []}
expected = recommender.recommend(histories)
(path,) = Path(sys.argv[1]).glob("*.safetensors")
# Truncation, as `cp` begins with, and then other contents of the same size.
for content in (b"", bytes(path.stat().st_size)):
    path.write_bytes(content)
    assert recommender.recommend(histories).equals(expected)
"""


@pytest.fixture(scope="module")
def saved_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    previous_umask = os.umask(UMASK)
    try:
        make_recommender(epochs=1).fit(make_cyclic_log(), out=directory, refit=False)
    finally:
        os.umask(previous_umask)
    return directory


@pytest.mark.parametrize("pattern", ["model-*.safetensors", "resume/state.safetensors", "model.json"])
def test_saved_file_mode_follows_umask(saved_directory, pattern):
    (path,) = saved_directory.glob(pattern)
    assert stat.S_IMODE(path.stat().st_mode) == 0o666 & ~UMASK


@pytest.mark.parametrize("name", ["model-0123456789abcdef.safetensors", "resume/state.safetensors"])
def test_writer_removes_partial_directory_of_killed_writer(saved_directory, name, tmp_path):
    path = tmp_path / name
    partial_directory = path.with_name(f".{path.name}.0123abcd.partial")
    unrelated_directory = path.with_name(".notes.partial")
    for directory in (partial_directory, unrelated_directory):
        directory.mkdir(parents=True)
        (directory / ".tmpAb12Cd").write_bytes(b"the temporary file of safetensors")
    Recommender.load(saved_directory).save(tmp_path)
    assert list(tmp_path.rglob("*.partial")) == [unrelated_directory]


def test_loaded_model_is_independent_of_weights_file(saved_directory, tmp_path):
    """A subprocess, because reading a truncated memory-mapped file raises SIGBUS."""
    directory = shutil.copytree(saved_directory, tmp_path / "copy")
    command = [sys.executable, "-c", OVERWRITE_SCRIPT, directory]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("pattern", ["model.json", "model-*.safetensors"])
def test_load_reports_unreadable_model_as_permission_error(saved_directory, pattern, monkeypatch):
    original_open = Path.open

    # chmod would have no effect when the tests run as root.
    def open_or_deny(path, *args, **kwargs):
        if path.match(pattern):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return original_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_or_deny)
    with pytest.raises(SeqrecError, match=r"cannot be read: .*Permission denied") as error:
        Recommender.load(saved_directory)
    assert "damaged" not in str(error.value)


def rewrite_json(directory, **changes):
    path = directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_weights(directory, change):
    (path,) = directory.glob("*.safetensors")
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda directory: rewrite_json(directory, format_version=4), "Upgrade seqrec"),
        (lambda directory: rewrite_json(directory, item_ids=["a"]), "damaged"),
        (lambda directory: rewrite_json(directory, weights="gone"), "damaged"),
        (lambda directory: (directory / "model.json").write_text("[1"), "damaged"),
        (lambda directory: (directory / "model.json").unlink(), "no saved model"),
        (lambda directory: rewrite_weights(directory, lambda data: data[:-9]), "damaged"),
        (lambda directory: rewrite_weights(directory, lambda data: data[:-1] + bytes([data[-1] ^ 1])), "checksum"),
    ],
)
def test_load_reports_damaged_or_newer_model(saved_directory, damage, message, tmp_path):
    directory = shutil.copytree(saved_directory, tmp_path / "copy")
    damage(directory)
    with pytest.raises(SeqrecError, match=message):
        Recommender.load(directory)


def test_save_fails_clearly_on_file_system_without_locks(tmp_path, monkeypatch):
    def deny_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    recommender = make_recommender(epochs=1, device=torch.device("cpu")).fit(make_cyclic_log(), refit=False)
    recommender.save(tmp_path / "run")
    assert Recommender.load(tmp_path / "run", device=torch.device("cpu")).settings.device == "cpu"
    monkeypatch.setattr("fcntl.flock", deny_lock)
    with pytest.raises(SeqrecError, match="No locks available"):
        recommender.save(tmp_path / "other")
