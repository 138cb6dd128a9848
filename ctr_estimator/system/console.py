"""What the user sees while a command runs."""

import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TextIO

import rich.console
import rich.progress
from rich.cells import cell_len

RANKING_HEADINGS = {"gauc": "GAUC", "ndcg_5": "NDCG@5", "ndcg_10": "NDCG@10", "mrr": "MRR"}
METRIC_HEADINGS = {
    "ne": "NE",
    "own_ne": "own NE",
    "log_loss": "log loss",
    "auc": "AUC",
    "pr_auc": "PR AUC",
    "calibration": "calibration",
    "accuracy": "accuracy",
    **RANKING_HEADINGS,
}


def number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def metrics_table(
    named: Mapping[str, Mapping[str, Any]], title: str = ""
) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """Return a header, and a row for each name. Only grouped rows have the ranking metrics."""
    named = {
        f"{name}, {label}" if label else name: own
        for name, metrics in named.items()
        for label, own in metrics.get("labels", {"": metrics}).items()
    }
    keys = [key for key in METRIC_HEADINGS if any(key in metrics for metrics in named.values())]
    return (title, "rows", *(METRIC_HEADINGS[key] for key in keys)), [
        (name, f"{metrics['rows']:,.0f}", *(number(metrics.get(key)) for key in keys))
        for name, metrics in named.items()
    ]


class Advance(Protocol):
    def __call__(self, rows: int, what: str | None = None, /) -> None:
        """Move a bar on by some rows, and maybe say anew what is being done."""


class Console:
    """Prints text to `out`, if there is one. Warnings and progress bars go to standard error."""

    def __init__(
        self, out: TextIO | None = None, warn: Callable[[str], None] | None = None
    ) -> None:
        self._out, self._warn = out, warn
        self._bar: rich.progress.Progress | None = None
        self.warnings: list[str] = []

    def say(self, text: str = "") -> None:
        if self._out:
            self._print(text, self._out)

    def warn(self, text: str) -> None:
        if self._warn:
            self._warn(text)
        else:
            self.warnings.append(text)
            self._print(f"warning: {text}", sys.stderr)

    def warn_each(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.warn(text)

    def print_json(self, result: dict[str, Any]) -> None:
        print(json.dumps(result | {"warnings": self.warnings}, allow_nan=False))

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
    ) -> None:
        """The first columns align left, and the numbers after them right."""
        lines = [list(map(_printable, row)) for row in (header, *rows)]
        widths = [
            max(map(cell_len, column)) for column in itertools.zip_longest(*lines, fillvalue="")
        ]
        for line in lines:
            cells = []
            for place, (cell, width) in enumerate(zip(line, widths, strict=False)):
                padding = " " * (width - cell_len(cell))
                cells.append(cell + padding if place < text_columns else padding + cell)
            self.say("  ".join(cells).rstrip())

    def metrics(self, named: Mapping[str, Mapping[str, Any]], title: str = "") -> None:
        self.table(*metrics_table(named, title))

    @contextmanager
    def progress(self, what: str, rows: int | None = None) -> Iterator[Advance]:
        """Show a bar on a terminal."""
        if not (self._out and sys.stderr.isatty()) or self._bar:
            yield lambda rows, what=None: None
            return
        bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.completed:,.0f} rows"),
            rich.progress.TimeElapsedColumn(),
            console=rich.console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = bar.add_task(what, total=rows)

        def advance(count: int, what: str | None = None) -> None:
            done = bar.tasks[0].completed + count
            # Each epoch starts anew.
            bar.update(task, completed=done % rows if rows else done, description=what)

        try:
            with bar:
                self._bar = bar
                yield advance
        finally:
            self._bar = None

    def _print(self, text: str, stream: TextIO) -> None:
        if self._bar and stream.isatty():
            self._bar.console.print(
                _printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True
            )
        else:
            print(_printable(text), file=stream, flush=True)


def _printable(text: str) -> str:
    """Keep control characters in users' data from reaching the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
