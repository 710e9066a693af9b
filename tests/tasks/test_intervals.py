import numpy as np
import pytest
import scipy.stats

from tfadv import tasks
from tfadv.tasks.intervals import bootstrap


@pytest.mark.parametrize(
    ("kind", "arguments", "shape"), [(tasks.Segmentation, (), (3, 4)), (tasks.Speech, (["_", "A"],), (4,))]
)
def test_the_bootstrap_at_once_equals_one_sample_after_another(kind, arguments, shape, rng):
    statistics = rng.integers(1, 50, (9, *shape)).cumsum(1).astype("f")
    task = kind(*arguments)
    found, expected = (bootstrap(task, statistics, adds_up=adds_up) for adds_up in (True, False))
    for name, (low, high) in found.items():
        assert (low, high) == pytest.approx(expected[name]) and low < high


@pytest.mark.parametrize("count", [1, 5, 100])
def test_equal_examples_get_the_exact_binomial_interval(count):
    perfect = np.tile(np.eye(2)[:1], (count, 3, 1))
    low, high = tasks.Segmentation().intervals(perfect)["miou"]
    assert (low, high) == pytest.approx(scipy.stats.binomtest(count, count).proportion_ci(method="exact"))
