import re
import runpy
from pathlib import Path

import keras
import pytest

import tfadv


def test_the_task_in_the_docs_works_in_both_directions_and_is_saved(tmp_path):
    page = (Path(__file__).parents[2] / "docs/custom-task.md").read_text(encoding="utf-8")
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    keras.utils.set_random_seed(0)
    names = runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")
    model, task, scorer, x, y = (names[name] for name in ("model", "task", "scorer", "x", "y"))
    assert scorer(x, y) == {"accuracy": 1}
    assert scorer(names["adversarial"], y)["accuracy"] == pytest.approx(0, abs=0.02)

    attack = tfadv.Houdini(model, task, epsilon=0.2, value_range=(0, 1), steps=100)
    keras.Sequential([keras.Input((20,)), attack]).save(tmp_path / "attack.keras")
    restored = keras.saving.load_model(tmp_path / "attack.keras").layers[0]
    assert scorer(restored(x, target=y + 0.2), y + 0.2)["accuracy"] > 0.95
