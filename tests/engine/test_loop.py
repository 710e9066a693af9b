import numpy as np
import pytest
import tensorflow as tf

from tfadv.engine import updates
from tfadv.engine.loop import Search
from tfadv.engine.objective import Objective, Reading
from tfadv.threats import L2, Linf
from tfadv.threats.allowed import AllowedSet

BALLS = {"inf": Linf, "2": L2}


class Field(Objective):
    def __init__(self, field):
        self.field = field

    def prepare(self, clean, data):
        return ()

    def read(self, x, context, progress):
        return Reading(self.field(x))


def run(field, update, radius, steps, norm="inf", size=6):
    ball = AllowedSet(BALLS[norm](1), tf.zeros((len(radius), size)), tf.constant(radius), (-9, 9))
    return Search(Field(field), update).run(ball, None, tf.constant(steps)).x.numpy()


@pytest.mark.parametrize("norm", BALLS)
def test_a_linear_score_ends_at_its_optimum_for_each_epsilon(norm, rng):
    slope, radius = rng.normal(size=(2, 6)).astype("f"), [0.5, 2.0]
    update = updates.chain(updates.relative_step(0.5, 0.1))
    best = np.sign(slope) if norm == "inf" else slope / np.linalg.norm(slope, axis=1, keepdims=True)
    np.testing.assert_allclose(
        run(lambda x: tf.constant(slope), update, radius, 5, norm), best * np.c_[radius], atol=1e-6
    )


def test_momentum_follows_equation_3(rng):
    peak = rng.uniform(-1, 1, (1, 6)).astype("f")
    x, total = np.zeros_like(peak), 0
    for _ in range(12):
        total = 0.9 * total + (peak - x) / np.abs(peak - x).sum()
        x = np.clip(x + 0.13 * np.sign(total), -0.8, 0.8)
    update = updates.chain(updates.momentum(0.9), updates.fixed_step(0.13))
    np.testing.assert_allclose(run(lambda x: peak - x, update, [0.8], 12), x, atol=1e-6)


def test_a_nan_gradient_spoils_nothing_else():
    gradient = tf.constant([[np.nan, 1.0], [-1.0, 1e-30]])
    update = updates.chain(updates.momentum(1), updates.fixed_step(1))
    np.testing.assert_array_equal(run(lambda x: gradient, update, [1.0, 1.0], 2, size=2), [[0, 1], [-1, 1]])
