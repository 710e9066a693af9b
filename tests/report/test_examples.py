import json

import numpy as np
import pytest

from tfadv.report.examples import SavedExamples, write_example


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_workers_publish_in_any_order_and_replace_an_earlier_run(tmp_path, order):
    out = tmp_path / "report"
    for numbers in ((0, 1), (1, 2)):
        workers = [SavedExamples(out) for _ in numbers]
        for worker in workers:
            worker.check_replaceable(True)
        names = [write_example(tmp_path, str(number), np.full(2, number, "f"), None) for number in numbers]
        entries = [{"file": name, "example": number} for name, number in zip(names, numbers, strict=True)]
        for rank in order:
            workers[rank].replace(entries, [tmp_path / names[rank]])
        index = json.loads((out / "examples/index.json").read_text())["examples"]
        assert [np.load(out / "examples" / item["file"])[0] for item in index] == list(numbers)
        assert len(list(out.rglob("*"))) == 4  # These are the folder, its index and two examples.
