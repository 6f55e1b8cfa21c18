import os
import socket
import subprocess
import sys
from pathlib import Path

from logs import make_cyclic_log, write_histories

TESTS_DIRECTORY = Path(__file__).parents[1]


def launch_torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(TESTS_DIRECTORY), str(TESTS_DIRECTORY.parent)]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run([*launcher, *arguments], env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]
    return result


def test_two_processes_match_one_process(tmp_path):
    launch_torchrun(TESTS_DIRECTORY / "training" / "two_processes.py", tmp_path)
    assert len(list(tmp_path.glob("done-*"))) == 2


def test_train_command_reports_once(tmp_path):
    data = write_histories(tmp_path / "log.txt", make_cyclic_log())
    result = launch_torchrun(
        "-m", "seqrec", "--", "train", data, "--out", tmp_path / "run", "--epochs=1", "--device=cpu"
    )
    assert result.stdout.count("Kept epoch 1") == result.stderr.count("epoch 1  loss") == 1
