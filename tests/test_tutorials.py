"""Runs the Python blocks of each tutorial, and compares their output with the page."""

import re
from pathlib import Path

import pytest

TUTORIALS = sorted((Path(__file__).parents[1] / "docs").glob("tutorial-*.md"))
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def extract_examples(page):
    """Yield each Python block's code and expected output: the next block if its language is text, or else ""."""
    blocks = list(CODE_BLOCK.finditer(page))
    for block, next_block in zip(blocks, [*blocks[1:], None], strict=True):
        if block[1] == "python":
            # Leading newlines make a traceback's line numbers match the page.
            code = "\n" * page.count("\n", 0, block.start(2)) + block[2]
            yield code, next_block[2] if next_block and next_block[1] == "text" else ""


def split_lines(text):
    return [line.rstrip() for line in text.rstrip().splitlines()]


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_tutorial_prints_documented_output(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    examples = list(extract_examples(path.read_text(encoding="utf-8")))
    assert any(expected_output for _, expected_output in examples)
    namespace = {"__name__": "tutorial"}
    for code, expected_output in examples:
        exec(compile(code, path, "exec"), namespace)
        assert split_lines(capsys.readouterr().out) == split_lines(expected_output), f"in the block:\n{code.lstrip()}"
