"""Runs the timed cases on a GPU: one process per core compiles a shard, and then the processes measure one at a time.

python -m benchmarks.on_gpu --out DIR [pytest options]

DIR receives each process's log, and the merged results as results.json and results.md.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from .report import render_markdown

_MAX_PROCESSES = 16
_GPU_CASE_FILTER = "not (start-up or CSV or daily_loop)"  # These cases do not exercise the GPU.
_SUCCESS_CODES = (0, 5)  # pytest exits with 5 if a shard has no test.


def _start_shard(index: int, shard_count: int, output_directory: Path, pytest_options: list[str]) -> subprocess.Popen:
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("test_speed.py")), "--full"]
    command += ["-k", _GPU_CASE_FILTER, f"--shard={index}/{shard_count}"]
    command += [f"--timing-lock={output_directory / 'timing.lock'}"]
    command += [f"--results={output_directory / f'shard-{index}.json'}", *pytest_options]
    # The shards already occupy all cores.
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    with (output_directory / f"shard-{index}.log").open("w") as log_file:
        return subprocess.Popen(command, env=environment, stdout=log_file, stderr=subprocess.STDOUT)


def _merge_shards(output_directory: Path) -> None:
    paths = list(output_directory.glob("shard-*.json"))
    if not paths:
        return
    shards = [json.loads(path.read_text()) for path in paths]
    rows = sorted((row for shard in shards for row in shard["rows"]), key=lambda row: row["index"])
    results = shards[0] | {"rows": rows}
    (output_directory / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    for path in paths:
        path.unlink()
    (output_directory / "results.md").write_text(render_markdown(results) + "\n", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, _MAX_PROCESSES))
    arguments, pytest_options = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    shard_count = arguments.processes
    processes = [_start_shard(index, shard_count, arguments.out, pytest_options) for index in range(shard_count)]
    try:
        failed_shards = [index for index, process in enumerate(processes) if process.wait() not in _SUCCESS_CODES]
    finally:
        # After Ctrl-C, wait for pytest to write its partial results.
        for process in processes:
            process.wait()
        _merge_shards(arguments.out)
    if failed_shards:
        print(f"Failed: see {', '.join(str(arguments.out / f'shard-{index}.log') for index in failed_shards)}")
    return int(bool(failed_shards))


if __name__ == "__main__":
    sys.exit(main())
