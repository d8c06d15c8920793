"""Summarises results, and prints them as tables or JSON."""

import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

Result = dict[str, Any]
Column = tuple[str, str, float]  # A heading, a dotted path into a result, and a scale.


def spread(samples: Iterable[float]) -> dict[str, float]:
    """The mean and some percentiles, or nothing if there are no samples."""
    if not (ordered := sorted(samples)):
        return {}
    percentiles = {f"p{p}": ordered[len(ordered) * p // 100] for p in (50, 90, 99)}
    return {"mean": statistics.fmean(ordered)} | percentiles


def medians(runs: list[Any]) -> Any:
    """The median of each figure, in the shape of one run."""
    if all(isinstance(run, dict) for run in runs):
        return {key: medians([run.get(key) for run in runs]) for key in runs[0]}
    return None if None in runs else statistics.median(runs)


def with_medians(by_name: dict[str, list[Result]]) -> list[tuple[str, Result]]:
    """Every run, and then the medians of those that were repeated."""
    each = [(name, run) for name, runs in by_name.items() for run in runs]
    return each + [(f"median: {name}", medians(runs)) for name, runs in by_name.items() if runs[1:]]


def show(value: float | None, scale: float = 1) -> str:
    if value is None:
        return "-"
    value *= scale
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def print_rows(rows: list[list[str]]) -> None:
    """A Markdown table whose first row is its headings."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print()


def print_results(title: str, columns: Sequence[Column], named: list[tuple[str, Result]]) -> None:
    def cell(result: Any, path: str, scale: float) -> str:
        for key in path.split("."):
            result = result.get(key) if result else None
        return show(result, scale)

    rows = [[title, *(column[0] for column in columns), "failed"]]
    for name, result in named:
        cells = (cell(result, path, scale) for _, path, scale in columns)
        rows.append([name, *cells, str(result.get("failed", "-"))])
    print_rows(rows)


def print_setup(setup: Result) -> None:
    print(", ".join(f"{key} {value}" for key, value in setup.items()))


def publish(results: Result, print_tables: Callable[[], None], json_path: str | None) -> None:
    """Does as --json says."""
    text = json.dumps(results, indent=1)
    if json_path == "-":
        print(text)
        return
    print_tables()
    if json_path:
        Path(json_path).write_text(text + "\n")
