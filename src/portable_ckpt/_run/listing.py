"""A run's folder as a table, for the command line."""

from __future__ import annotations

import contextlib
from typing import Any

from .._core.errors import FormatError, as_size, printable
from .._formats.manifest import json_metrics
from .._storage.opening import path_of
from .._storage.remote import StorageOptions
from .._transfer import background
from .run_folder import RunFolder, SavedStep


def checkpoints_in(folder: str, storage_options: StorageOptions) -> list[dict[str, Any]]:
    """The oldest first, fit for JSON. There are none if it is no run's folder."""
    if folder.startswith(("http:", "https:")):  # listing a file there would download it
        return []
    background.wait_for(folder)
    run_folder, rows = RunFolder(path_of(folder) or "", storage_options), []
    try:
        entries = run_folder.entries()
    except (OSError, ValueError):  # it is a file, or opening it as one will say what is wrong
        return []
    for entry in reversed(entries):
        with contextlib.suppress(FileNotFoundError):  # it has just been pruned
            if (found := run_folder.examine(entry)) is not None:
                metrics, diverged = (
                    (found.metrics, found.diverged) if isinstance(found, SavedStep) else ({}, None)
                )
                rows.append(
                    {
                        **entry._asdict(),
                        "nbytes": run_folder.folder.size(entry.name),
                        "metrics": json_metrics(metrics),
                        "diverged": diverged,
                        "error": str(found) if isinstance(found, FormatError) else None,
                    }
                )
    return rows


def as_table(rows: list[dict[str, Any]]) -> list[str]:
    names = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    table = [["step", *(printable(name, 30) for name in names), "size", "name"]]
    for row in rows:
        metrics = (f"{float(row['metrics'][name]):g}" if name in row["metrics"] else "" for name in names)
        name = row["name"] + (
            " (cannot be read)" if row["error"] else " (diverged)" if row["diverged"] else ""
        )
        table.append([f"{row['step']:,}", *metrics, as_size(row["nbytes"]), name])
    widths = [max(map(len, column)) for column in zip(*table)]
    return ["  ".join([*map(str.rjust, cells[:-1], widths), cells[-1]]) for cells in table]
