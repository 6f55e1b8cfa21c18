"""Turns saved results into a table and a plot.

python -m benchmarks.report RESULTS.json PAGE.md    also writes PAGE.png
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from .cases import OURS

Row = dict[str, Any]


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _time_of(row: Row) -> str:
    return _time(row["seconds"]) + (f" ± {row['spread'] / 2:.0%}" if row.get("spread") else "")


def _memory(row: Row) -> str:
    return "" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:,.0f}"


def _rate(row: Row) -> str:
    rate = row["work"] / row["seconds"]
    size, prefix = (1e6, "M") if rate >= 1e6 else (1e3, "k") if rate >= 1e3 else (1, "")
    return "" if row["work"] == 1 else f"{rate / size:.3g}{prefix} {row['unit']}/s"


def _cases(rows: list[Row]) -> list[tuple[Row, list[Row]]]:
    """Each of our rows, with the other contenders, fastest first."""
    others = defaultdict(list)
    for row in sorted(
        (row for row in rows if "failed" not in row and row["contender"] != OURS), key=lambda row: row["seconds"]
    ):
        others[row["group"], row["shape"], row["mode"]].append(row)
    return [(row, others[row["group"], row["shape"], row["mode"]]) for row in rows if row["contender"] == OURS]


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (header, ["-" * width for width in widths], *rows) if rows else ()
    return ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in lines]


def markdown(results: dict[str, Any]) -> str:
    with_floor = "H100" in results["machine"]["hardware"]
    header = [
        "case",
        "shape",
        "time",
        *["floor"] * with_floor,
        "throughput",
        "MB",
        "fastest alternative",
        "its time",
        "its MB",
        "ratio",
        "others (ratio)",
    ]
    table = []
    for ours, others in _cases(results["rows"]):
        best = next((row for row in others if not row["contender"].startswith(OURS)), None)
        floor = [_time(ours["floor_seconds"]) if ours["floor_seconds"] else ""] * with_floor
        rival = (
            [best["contender"], _time_of(best), _memory(best), f"{best['seconds'] / ours['seconds']:.2f}x"]
            if best
            else [""] * 4
        )
        rest = "; ".join(
            f"{row['contender']} {row['seconds'] / ours['seconds']:.2f}x" for row in others if row is not best
        )
        shape = ours["shape"] + ", graph replay" * (ours["mode"] == "graph")
        table.append([ours["group"], shape, _time_of(ours), *floor, _rate(ours), _memory(ours), *rival, rest])
    table.sort(key=lambda cells, order=[cells[0] for cells in table]: order.index(cells[0]))
    lines = _table(header, table)
    if counts := results.get("counts"):
        lines += [
            "",
            "The GPU path, counted without a GPU:",
            "",
            *_table(list(counts[0]), [list(x.values()) for x in counts]),
        ]
    failed = [
        f"- {row['contender']}, {row['group']}, {row['shape']}: {row['failed']}"
        for row in results["rows"]
        if "failed" in row
    ]
    title = "; ".join(f"{name}: {value}" for name, value in results["machine"].items())
    return "\n".join([title, "", *lines, *(["", "Could not run, or gave another result:", *failed] if failed else [])])


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    figure.suptitle(f"{results['machine']['hardware']}, {results['machine']['backend']}")
    for column, axis in zip(figure.subplots(2, 2).T, ("length", "items"), strict=True):
        rows = [
            row for row in results["rows"] if row.get("curve") and row["curve"][0] == axis and row["mode"] == "eager"
        ]
        for name in dict.fromkeys(row["contender"] for row in rows):
            own = sorted((row for row in rows if row["contender"] == name), key=lambda row: row["curve"][1])
            places = [row["curve"][1] for row in own]
            column[0].loglog(places, [row["work"] / row["seconds"] for row in own], "o-", label=name)
            column[1].loglog(places, [row["peak_bytes"] / 2**20 for row in own], "o-")
        column[0].set(title=rows[0]["group"], ylabel="real tokens a second")
        column[1].set(xlabel=axis, ylabel="peak MB")
        column[0].legend()
        for axes in column:
            axes.tick_params(which="minor", labelbottom=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    page = Path(sys.argv[2])
    plot(saved, picture := page.with_suffix(".png"))
    intro = "Written by `python -m benchmarks.report`. [Speed](speed.md) gives the method. Ratios below 1 are losses."
    page.write_text(f"# Benchmark results\n\n{intro}\n\n{markdown(saved)}\n\n![Speed and memory]({picture.name})\n")
