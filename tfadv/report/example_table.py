"""`examples.csv`: one row for each example."""

import csv
import io
from pathlib import Path

import numpy as np

COLUMNS = ("name", "clean", "worst_case", "distance")
HEADER = ",".join(COLUMNS)
# A spreadsheet would run a cell that starts with one of these. An apostrophe in front makes it text.
_NEEDS_APOSTROPHE = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def as_text(cell: str) -> str:
    """A cell that a spreadsheet shows, and does not run."""
    return f"'{cell}" if cell.startswith(_NEEDS_APOSTROPHE) else cell


def to_csv(examples: dict[str, np.ndarray]) -> str:
    names = map(as_text, examples["name"].tolist())
    writer = csv.writer(text := io.StringIO())
    writer.writerow(COLUMNS)
    writer.writerows(zip(names, *(examples[column].tolist() for column in COLUMNS[1:]), strict=True))
    return text.getvalue()


def read(path: Path) -> dict[str, np.ndarray]:
    """The table that `to_csv` wrote. One that has since been saved in another form gives an empty dict."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        numbers = {column: np.array([row[column] for row in rows], float) for column in COLUMNS[1:]}
        return {"name": np.array([row["name"].removeprefix("'") for row in rows]), **numbers}
    except (ValueError, KeyError, csv.Error):
        return {}
