import csv
import io
import json
import re
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from logs import DAY_SECONDS, START_TIME, make_event_frame

from seqrec.cli.main import main

IDS = ["=1+1", "[red]", "<b>", "-5", "+1.5", "@x", "007", "a\x1b[2Jb", "NA", "-x"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    with (directory / "events.csv").open("w", newline="") as file:
        events = [(f"=u{user}", IDS[(user + n) % 10], n) for user in range(30) for n in range(4)]
        csv.writer(file).writerows([("user_id", "item_id", "timestamp"), *events])
    (directory / "settings.toml").write_text("dim = 8\nmax-len = 9\nepochs = 5\n")
    paths = str(directory / "run"), str(directory / "events.csv")
    assert (
        main(["train", paths[1], "--out", paths[0], "--config", str(directory / "settings.toml"), "--epochs", "2"]) == 0
    )
    return paths


def test_train_writes_run_directory(run):
    directory = Path(run[0])
    metrics = json.loads((directory / "metrics.json").read_text())
    assert metrics["protocol"] == {"split": "last_visit", "ranking": "full", "remove_seen": True}
    assert {"hr@10", "ndcg@10", "mrr@20", "coverage@5"} <= metrics["test"].keys() & metrics["validation"].keys()
    assert metrics["baselines"]["markov"]["test"]["hr@1"] == 1
    assert [metrics["settings"][name] for name in ("dim", "max_len", "epochs")] == [8, 9, 2]
    history = [json.loads(line) for line in (directory / "history.jsonl").read_text().splitlines()]
    assert [(line["epoch"], line["loss"] > 0, line["train_seconds"] > 0) for line in history] == [
        (1, True, True),
        (2, True, True),
    ]
    assert (directory / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_and_inspect_report_metrics(run, capsys):
    assert main(["evaluate", *run, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test"] == json.loads(Path(run[0], "metrics.json").read_text())["test"]
    assert main(["inspect", run[1]]) == 0
    statistics = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert (statistics["users"], statistics["items"], statistics["events"]) == ("30", "10", "120")


def test_recommend_keeps_ids_as_text_in_every_output(run, tmp_path, capsys):
    (tmp_path / "items.csv").write_text("item_id,title\n007,[bold]Bond\n")
    for output_options in ([], ["--out", tmp_path / "r.csv", "--escape-ids"], ["--out", tmp_path / "r.parquet"]):
        assert main(["recommend", *run, "--titles", str(tmp_path / "items.csv"), *map(str, output_options)]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("[red]", "=1+1", "<b>", "[bold]Bond", r"a\x1b[2Jb")) and "\x1b" not in output
    assert set(pq.read_table(tmp_path / "r.parquet")["item_id"].to_pylist()) == set(IDS)
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert {row["item_id"] for row in rows} - set(IDS) == {"'=1+1", "'@x", "'-x"}
    assert (len(rows), rows[0]["user_id"]) == (30 * 6, "'=u0")


def test_csv_output_escapes_ids_only_on_request(run, tmp_path, capsys):
    output_path = tmp_path / "r.csv"
    log = tmp_path / "log.csv"
    titles = tmp_path / "items.csv"
    titles.write_text("item_id,title\n-5,=2+2\n")
    output_path.write_text("previous output")
    for user, status in (("-9e1ONYQuAa", 2), ("-7", 0)):
        assert output_path.read_text() == "previous output"
        log.write_text("".join(["user_id,item_id\n", *(f"{user},{item}\n" for item in ("=1+1", "@x", "-x"))]))
        assert main(["recommend", run[0], str(log), "--out", str(output_path), "--titles", str(titles)]) == status
    assert re.search(r"'-9e1ONYQuAa' as a formula.*\.parquet.*--escape-ids", capsys.readouterr().err)
    rows = {row["item_id"]: row for row in csv.DictReader(output_path.read_text().splitlines())}
    assert rows.keys() == set(IDS) - {"=1+1", "@x", "-x"}
    assert (rows["-5"]["user_id"], rows["-5"]["title"]) == ("-7", "'=2+2")


def test_recommend_escapes_titles_that_stdout_cannot_encode(run, tmp_path, monkeypatch):
    (tmp_path / "items.csv").write_text("item_id,title\n007,Amélie 東京\n", "utf-8")
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(["recommend", *run, "--titles", str(tmp_path / "items.csv")]) == 0
    assert rb"Am\xe9lie \u6771\u4eac" in terminal.buffer.getvalue()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("command", [["recommend", "RUN", "DATA"], ["evaluate", "RUN", "DATA", "--json"], ["--help"]])
def test_commands_report_full_disk_on_stdout(run, command, capsys):
    with open("/dev/full", "w") as full_device, redirect_stdout(full_device):
        assert main([{"RUN": run[0], "DATA": run[1]}.get(argument, argument) for argument in command]) == 2
    assert "Cannot write the output: [Errno 28] No space left" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["train", "missing.csv"], "missing.csv"),
        (["train", "DATA", "--dropout", "2"], "dropout must be"),
        (["train", "DATA", "--temperature", "0.05"], "temperature would do nothing"),
        (["train", "DATA", "--no-tied", "--loss=BCE", "--update=rows"], "needs a tied table"),
        (["train", "DATA", "--model", "gru"], "model must be one of"),
        (["train", "DATA", "--config", "DATA"], "Cannot read the settings"),
        (["train", "DATA", "--out", "RUN"], "already holds a run"),
        (["recommend", "RUN", "DATA", "--out", "DATA"], "would replace the input"),
        (["recommend", "RUN", "DATA", "--out", "r.xlsx"], ".csv or .parquet"),
        (["recommend", "RUN", "DATA", "--user", "nobody"], "no user 'nobody'"),
        (["recommend", "RUN", "DATA", "--allow", "gone.txt"], "gone.txt"),
        (["recommend", "RUN", "DATA", "--at", "2024-01-31"], "at must be numeric"),
        (["train", "DATA", "--warm-start", "RUN", "--refit"], "--refit cannot go with --warm-start"),
        (["train", "DATA", "--warm-start", "RUN", "--dim", "4", "--out", "RUN"], "dim cannot change"),
        (["train", "DATA", "--items-id-column", "id"], "there is no --items"),
        (["evaluate", "nowhere", "DATA"], "no saved model"),
    ],
)
def test_errors_name_their_cause(run, arguments, message, capsys):
    assert main([{"RUN": run[0], "DATA": run[1]}.get(argument, argument) for argument in arguments]) == 2
    assert message in capsys.readouterr().err


def test_parser_rejects_unknown_option(capsys):
    with pytest.raises(SystemExit):
        main(["train", "x", "--max-length", "5"])
    assert "--max-length" in capsys.readouterr().err


def test_demo_learns_and_recommends(capsys):
    assert main(["demo"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    hit_rates = {fields[1]: float(fields[2]) for fields in lines if fields[:1] == ["test"]}
    assert hit_rates["sasrec"] > 0.6 and hit_rates["popularity"] < 0.1
    assert ["ana", "A1", "C5", "A2", "C6", "A3"] in [fields[:6] for fields in lines]


@pytest.mark.parametrize(
    "code, absent_modules",
    [
        ("import seqrec.kernels", ["pyarrow", "rich", "safetensors", "matplotlib"]),
        ("import seqrec.models", ["pyarrow", "rich", "safetensors", "matplotlib"]),
        ("from seqrec.cli.main import build_parser; build_parser()", ["torch", "numpy", "pydantic"]),
    ],
)
def test_imports_skip_heavy_dependencies(code, absent_modules):
    script = f"import sys; {code}; print([name for name in {absent_modules} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=Path(__file__).parents[2]) == "[]\n"


@pytest.mark.parametrize("data", [["days"], ["days/*.csv"], ["days/1.csv", "days/2.csv"]])
def test_commands_read_log_from_several_files(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("days").mkdir()
    for day in (1, 2):
        rows = [f"{user}.0,{(user + day + step) % 7}" for user in range(9) for step in (0, 3)]
        Path(f"days/{day}.csv").write_text("\n".join(["user,item", *rows, ",5"]))
    data = [*data, "--missing-users", "drop"]
    assert main(["train", *data, "--epochs", "1", "--dim", "8"]) == 0
    assert main(["recommend", "runs/days-sasrec", *data, "--user", "3"]) == 0
    assert main(["recommend", "runs/days-sasrec", *data, "--out", "days/2.csv"]) == 2
    assert "would replace the input" in capsys.readouterr().err


def read_user_item_pairs(path):
    return [(row["user_id"], row["item_id"]) for row in pq.read_table(path).to_pylist()]


@pytest.mark.parametrize(
    "option, text, expected",
    [
        ("--allow", "007\nNA\n\n-x\nnope\n", {"007", "NA", "-x"}),
        ("--allow", 'In stock\r\nItem ID;\r\n"007";\r\nNA;\r\n', {"007", "NA"}),
        ("--allow", "price,Item ID\n3,007\n4,-x\n", {"007", "-x"}),
        ("--allow", "user_id,item_id\n=u0,007\n=u1,NA\n", {"007"}),
        ("--allow", "item_id\n", None),
        ("--exclude", "user_id;item_id\n=u0;007\n=u1;NA\n", set(IDS[4:]) - {"007"}),
        ("--exclude", "", set(IDS[4:])),
    ],
)
def test_recommend_reads_item_filter_from_file(run, option, text, expected, tmp_path):
    filter_path = tmp_path / "filter.txt"
    output_path = tmp_path / "r.parquet"
    filter_path.write_bytes(text.encode())
    status = main(["recommend", *run, "--user", "=u0", option, str(filter_path), "--out", str(output_path)])
    assert status == (2 if expected is None else 0)
    assert expected is None or {item for _, item in read_user_item_pairs(output_path)} == expected


def test_recommend_rank_and_similar_apply_item_options(run, tmp_path, capsys):
    path = tmp_path / "r.parquet"
    output_options = ["--out", str(path)]
    filter_options = ["--no-remove-seen", "--allow-item", "<b>", "--allow-item", "NA", "--exclude-item", "NA"]
    assert main(["recommend", *run, "--user", "=u0", *filter_options, *output_options]) == 0
    assert read_user_item_pairs(path) == [("=u0", "<b>")]
    (tmp_path / "pairs.csv").write_text("user,item\n=u0,nope\n=u0,NA\n=u0,+1.5\n")
    assert main(["rank", *run, "--candidates", str(tmp_path / "pairs.csv"), *output_options]) == 0
    assert read_user_item_pairs(path) == [("=u0", "+1.5"), ("=u0", "NA"), ("=u0", "nope")]
    assert main(["similar", run[0], "nope", "007", "--allow-item", "NA"]) == 0
    output = capsys.readouterr()
    assert output.out.splitlines()[-1].split()[:2] == ["007", "NA"] and "no item 'nope'" in output.err


def test_train_supports_items_refit_and_warm_start(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame = make_event_frame(30)
    frame[frame.timestamp < START_TIME + 5 * DAY_SECONDS].to_csv("old.csv", index=False)
    frame.to_csv("new.csv", index=False)
    Path("items.csv").write_text("\n".join(["code,shelf,note", *(f"{item},{item % 5},n" for item in range(42))]))
    items = ["--items", "items.csv", "--items-id-column", "code", "--items-column", "note=skip"]
    train = ["train", "old.csv", "--kind-column", "kind", "--request-time", "--epochs", "1", "--dim", "8", *items]
    assert main(train) == 0
    assert re.search(r"told each target's time.*not seen the newest events", capsys.readouterr().out, re.DOTALL)
    assert main([*train, "--resume", "--refit"]) == 0
    assert "not seen the newest" not in capsys.readouterr().out
    original_description = Path("runs/old-sasrec/model.json").read_text()
    assert main(["train", "new.csv", "--warm-start", "runs/old-sasrec", *items]) == 0
    assert "before it learned them" in capsys.readouterr().out
    assert Path("runs/old-sasrec/model.json").read_text() == original_description
    assert main(["recommend", "runs/new-sasrec", "new.csv", "--at", "2023-11-22", "--allow-item", "41"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["0", "41"]
