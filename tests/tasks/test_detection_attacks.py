import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tfadv.tasks import Detection
from tfadv.victims.graph.box_logits import box_logits

pytestmark = pytest.mark.usefixtures("unoptimised")

CENTRES = np.stack(np.meshgrid(*[np.arange(2, 32, 4)] * 2), -1).reshape(-1, 2).astype("f")


def scenes(rng, number):
    """Up to two faint rectangles on noise. A rectangle's class is its colour."""
    images, labels = rng.normal(0.4, 0.04, (number, 32, 32, 3)).astype("f"), np.full((number, 2, 5), -1, "f")
    for image, rows in zip(images, labels, strict=True):
        for half in rng.permutation(2)[: rng.integers(1, 3)]:
            (width, height), index = rng.integers(8, 14, 2), rng.integers(3)
            x, y = 16 * half + rng.integers(16 - width), rng.integers(32 - height)
            image[y : y + height, x : x + width, index] += 0.3
            rows[half] = x, y, x + width, y + height, index
    return images.clip(0, 1), labels


@pytest.fixture(scope="module")
def network():
    """A detector that gives, for each of 8x8 cells, class logits and the distances to a box's sides."""
    keras.utils.set_random_seed(0)
    convolutions = [
        keras.layers.Conv2D(16, size, stride, "same", activation="relu") for size, stride in ((4, 4), (3, 1), (3, 1))
    ]
    layers = [keras.layers.Rescaling(5, -2), *convolutions, keras.layers.Conv2D(7, 1), keras.layers.Reshape((64, 7))]
    network = keras.Sequential([keras.Input((32, 32, 3)), *layers])
    images, labels = scenes(np.random.default_rng(0), 512)
    sides = np.concatenate([CENTRES - labels[:, :, None, :2], labels[:, :, None, 2:4] - CENTRES], -1)
    inside = sides.min(-1, keepdims=True) > 1
    wanted = (inside * np.concatenate([sides / 6, np.eye(3)[labels[:, :, None, 4].astype(int)].repeat(64, 2)], -1)).sum(
        1
    )

    def loss(wanted, outputs):
        classes = tf.nn.sigmoid_cross_entropy_with_logits(wanted[..., 4:], outputs[..., 4:])
        places = tf.where(wanted[..., :4] > 0, tf.abs(wanted[..., :4] - outputs[..., :4]), 0)
        return tf.reduce_sum(classes, -1) + tf.reduce_sum(places, -1)

    network.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 320)), loss, steps_per_execution=32
    )
    network.fit(images, wanted, batch_size=16, epochs=10, verbose=0)
    return network


def detector(network, sharpness=1, top=None):
    def model(x):
        outputs = network(x)
        boxes = tf.concat([CENTRES - 6 * outputs[..., :2], CENTRES + 6 * outputs[..., 2:4]], -1)
        scores = tf.sigmoid(sharpness * outputs[..., 4:])
        if top is None:
            return {"boxes": boxes, "scores": scores}
        scores, kept = tf.math.top_k(tf.reshape(scores, [-1, 64 * 3]), top)
        return {"boxes": tf.gather(boxes, kept // 3, batch_dims=1), "scores": scores, "classes": kept % 3}

    return model


def attack(kind, model, **settings):
    return kind(model, Detection(), **{"epsilon": 0.04, "value_range": (0, 1), "steps": 20, **settings})


@pytest.mark.parametrize("form", [{}, {"sharpness": 100}, {"top": 64}], ids=["candidates", "saturated", "final"])
def test_houdini_lowers_map_at_least_as_far_as_pgd(network, rng, form):
    (images, labels), model = scenes(rng, 16), detector(network, **form)
    scorer = tfadv.Scorer(model, Detection())
    clean = scorer(images, labels)
    houdini, pgd = (scorer(attack(kind, model)(images, labels), labels) for kind in (tfadv.Houdini, tfadv.PGD))
    assert clean["ap50"] > 0.5
    for name in clean:
        assert houdini[name] <= pgd[name] < 0.7 * clean[name]
        assert houdini[name] < 0.15 * clean[name]


def test_targets_are_placed_and_objects_vanish(network, rng):
    (images, labels), model = scenes(rng, 16), detector(network)
    scorer, target = tfadv.Scorer(model, Detection()), np.roll(labels, 1, 0)
    attacks = [attack(kind, model, epsilon=0.1, steps=100) for kind in (tfadv.Houdini, tfadv.PGD)]
    houdini, pgd = (scorer(one(images, target=target), target) for one in attacks)
    assert scorer(images, target)["ap50"] < 0.1
    assert houdini["ap50"] > 0.75
    assert pgd["ap50"] > 0.35
    assert houdini["map"] >= pgd["map"]
    assert (scorer.predict(attacks[0](images, target=np.full_like(labels, -1))) == -1).all()


def test_without_labels_boxes_are_lost_and_empty_images_gain_some(network, rng):
    (images, labels), model = scenes(rng, 8), detector(network)
    images[0], labels[0] = rng.normal(0.4, 0.04, images.shape[1:]), -1
    scorer, attacked = tfadv.Scorer(model, Detection()), attack(tfadv.Houdini, model, epsilon=0.08)(images)
    assert scorer(attacked, labels)["map"] < 0.05
    assert scorer.predict(images)[0, 0, 4] == -1 < scorer.predict(attacked)[0, 0, 4]


@pytest.mark.parametrize(
    "move",
    [
        lambda f, x: tf.concat([f(x[:, :2]), f(x[:, 2:])], 1)[..., :-1],
        lambda f, x: tf.gather(tf.reduce_max(f(x), -1), [[2, 0], [1, 1]], batch_dims=1),
        lambda f, x: tf.gather_nd(tf.transpose(tf.stack([f(x), f(-x)], 1), [0, 2, 1, 3]), [[0, 1], [1, 2]]),
        lambda f, x: tf.cast(tf.squeeze(tf.slice(f(tf.cast(x, tf.float64)), [0, 0, 1], [2, 3, 1]), 2), tf.float32),
    ],
)
def test_saturated_logits_are_found_behind_moved_scores(rng, move):
    x = tf.constant(rng.normal(0, 200, (2, 3, 4)), tf.float32)
    np.testing.assert_array_equal(tf.function(lambda x: box_logits(move(tf.sigmoid, x)))(x), move(tf.identity, x))


def test_logits_follow_the_models_own_order_among_tied_scores():
    best = tf.function(lambda x: box_logits(tf.math.top_k(tf.sigmoid(x), 2).values))
    assert best(tf.constant([[0.0, 50, 90]])).numpy().tolist() == [[50, 90]]
