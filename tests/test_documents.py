"""Runs the examples and the manual's code, and checks the manual's links and generated pages."""

import re
import runpy
import shlex
import sys
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from logs import make_cyclic_log
from markdown_it import MarkdownIt

from seqrec.cli.main import main
from seqrec.config.settings import make_run_settings_class
from seqrec.models import MODELS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


@cache
def parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def get_code_blocks(page, language):
    return [token.content for token in parse_page(ROOT / page) if token.type == "fence" and token.info == language]


def run_python_blocks(page):
    namespace = {"__name__": "manual"}
    for block in get_code_blocks(page, "python"):
        exec(block, namespace)
    return namespace


def run_example(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "events.csv"])
    return runpy.run_path(str(ROOT / "examples" / name))


def get_anchors(path):
    """Return the anchors that GitHub generates for the page's headings."""
    slug_counts = Counter()
    for previous, token in pairwise(parse_page(path)):
        if previous.type == "heading_open":
            title = "".join(child.content for child in token.children)
            slug_counts[re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{slug}-{index}" if index else slug for slug, count in slug_counts.items() for index in range(count)}


def find_broken_links(path):
    """Yield the relative links and images whose file or anchor does not exist."""
    inline_tokens = (child for token in parse_page(path) for child in token.children or ())
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline_tokens)):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = path.parent / unquote(url.path) if url.path else path
        if not target.exists() or (url.fragment and unquote(url.fragment) not in get_anchors(target)):
            yield link


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def events_csv(working_directory):
    rows = [f"{user},{item:07},{time}" for user, items in make_cyclic_log().items() for time, item in enumerate(items)]
    Path("events.csv").write_text("\n".join(["user_id,item_id,timestamp", *rows]))


def test_convert_sasrec_example_preserves_loss_and_gradients(backend):
    namespace = runpy.run_path(str(ROOT / "examples" / "convert_sasrec.py"))
    torch.testing.assert_close(namespace["fast_loss"], namespace["plain_loss"])
    actual = torch.autograd.grad(namespace["fast_loss"], list(namespace["fast_model"].parameters()))
    expected = torch.autograd.grad(namespace["plain_loss"], list(namespace["plain_model"].parameters()))
    torch.testing.assert_close(actual, expected)


def test_readme_examples_run_in_empty_directory(working_directory):
    namespace = run_python_blocks("README.md")
    assert namespace["out"].shape == namespace["q"].shape
    assert namespace["top"].group_by("user_id").aggregate([("rank", "max")])["rank_max"].to_pylist() == [10] * 100
    assert Path("model/model.json").exists()
    for command in get_code_blocks("README.md", "sh")[-1].splitlines():
        assert main(shlex.split(command)[1:]) == 0
    assert len(Path("top.csv").read_text().splitlines()) == 1 + 10 * 100


def test_models_page_training_loop_learns_next_item():
    assert run_python_blocks("docs/models.md")["best"][0, 0] == 4


def test_custom_models_page_runs_and_matches_gru_example(events_csv):
    assert run_python_blocks("docs/own-models.md")["recommender"].model.gru.num_layers == 2
    example = (ROOT / "examples" / "gru.py").read_text()
    assert example.split("\n\n", 1)[1] in (ROOT / "docs" / "own-models.md").read_text()
    assert len(example.splitlines()) < 40


def test_daily_loop_example_serves_same_items_from_onnx(working_directory, monkeypatch):
    pytest.importorskip("onnxruntime")
    namespace = run_example("daily_loop.py", monkeypatch)
    assert namespace["onnx_items"] == namespace["seqrec_items"]
    assert len(namespace["onnx_items"]) == 10
    assert set(namespace["onnx_items"]) == {f"item {number}" for number in range(3, 100, 10)}


def test_optuna_example_completes_and_prunes_trials(events_csv, monkeypatch):
    pytest.importorskip("optuna")
    study = run_example("tune_with_optuna.py", monkeypatch)["study"]
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    assert study.best_value > 0.5


def test_mlflow_example_logs_losses_and_model(events_csv, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    namespace = run_example("log_to_mlflow.py", monkeypatch)
    client = mlflow.MlflowClient()
    run_id = namespace["run"].info.run_id
    logged_losses = [metric.value for metric in client.get_metric_history(run_id, "train_loss")]
    assert logged_losses == [entry["loss"] for entry in namespace["model"].history]
    assert "model/model.json" in [file.path for file in client.list_artifacts(run_id, "model")]


def test_settings_page_lists_every_setting():
    page = (ROOT / "docs" / "settings.md").read_text()
    settings_classes = [make_run_settings_class(model_class.Settings) for model_class in MODELS.values()]
    names = {name for settings_class in settings_classes for name in settings_class.get_declarations()}
    assert [name for name in names if f"`{name}`" not in page] == []


def test_api_reference_is_up_to_date():
    pytest.importorskip("griffe")
    expected = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))["generate_page"]()
    is_up_to_date = (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == expected
    assert is_up_to_date, "docs/api.md is out of date: run `python docs/generate_api.py`"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(path):
    assert list(find_broken_links(path)) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    path = tmp_path / "page.md"
    path.write_text(
        "# A run's `top_k`\n\n```\n# comment\n[code](ignored.md)\n```\n\n"
        "[valid](page.md#a-runs-top_k) [anchor](#comment) [file](missing.md) ![image](missing.png)\n"
    )
    assert list(find_broken_links(path)) == ["#comment", "missing.md", "missing.png"]
