"""What a report shows of a table's rows."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfadv.evaluation.windows import Example
from tfadv.report.example_table import as_text
from tfadv.threats.columns import Rule
from tfadv.victims.table import MOVING, NamedColumns


@dataclasses.dataclass(frozen=True)
class Table:
    """The threat's rules as the user gave them, and the same by position in the attacked array.

    `named` is `None` if the user's data is that array itself. `bin_edges` are those of the model's discretisations.
    """

    rules: Sequence[Rule]
    positions: Sequence[Rule]
    named: NamedColumns | None = None
    bin_edges: Sequence[float] = ()

    def used(self, clean: np.ndarray, attacked: np.ndarray) -> np.ndarray:
        """For each row of these batches and each rule, whether the attack has changed its columns."""
        return np.stack([(clean != attacked)[:, rule.keys].any(1) for rule in self.positions], 1)

    def changes(self, example: Example, x: np.ndarray) -> list[list[str]]:
        """The title of each column that differs in the version `x`, and its value before and after."""
        before, after = self._row(example, example.x), self._row(example, x)
        keys = [key for rule in self.rules for key in rule.keys if before[key] != after[key]]
        return [[Rule((key,), "reach").title, _shown(before[key]), _shown(after[key])] for key in keys]

    def as_csv(self, example: Example, x: np.ndarray) -> str:
        """The version `x` with all its columns, under a header."""
        row, text = self._row(example, x), io.StringIO()
        for cells in (row, row.values()):
            csv.writer(text).writerow(as_text(cell) if isinstance(cell, str) else cell for cell in cells)
        return text.getvalue()

    def _row(self, example: Example, x: np.ndarray) -> dict[Any, Any]:
        if self.named is None:
            return dict(enumerate(x.tolist()))
        columns = self.named.as_arrays({name: part[None] for name, part in {**example.others, MOVING: x}.items()})
        return {name: values.item() if values.size == 1 else values[0].tolist() for name, values in columns.items()}


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)
