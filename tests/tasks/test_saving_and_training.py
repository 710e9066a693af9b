import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tfadv.tasks import Classification, Embedding, Regression, Segmentation

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]
BUDGET = {"epsilon": 0.02, "value_range": (0, 1), "steps": 4}
CASES = {
    "scalar": (Regression(), 1, lambda x: x.mean((1, 2, 3))),
    "depth": (Regression("delta1"), None, lambda x: np.where(x[..., 0] > 0.1, x[..., 1] + 1, np.nan)),
    "embedding": (Embedding(), 3, lambda x: x[:, 0, 0] - 0.5),
    "recall": (Classification("recall"), 2, lambda x: (x[:, 0, 0, 0] > 0.7).astype("int32")),
    "dice": (Segmentation(metric="dice"), None, lambda x: (x[..., 0] > 0.7).astype("int32")),
}


@pytest.fixture(params=CASES)
def case(request, rng):
    keras.utils.set_random_seed(0)
    (task, size, labels), x = CASES[request.param], rng.random((64, 3, 3, 3), "f")
    layers = [keras.layers.Flatten(), keras.layers.Dense(size)] if size else [keras.layers.Dense(1)]
    return task, keras.Sequential([keras.Input((3, 3, 3)), keras.layers.Dense(16, "relu"), *layers]), x, labels(x)


def test_an_attack_is_saved_and_exported(case, tmp_path):
    task, model, x, y = case
    attack = tfadv.Houdini(model, task, **BUDGET)
    expected = attack(x, y)
    attack.save(tmp_path / "attack.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "attack.keras").layers[0](x, y), expected)
    attack.export(tmp_path / "export", verbose=False)
    serve = (loaded := tf.saved_model.load(tmp_path / "export")).signatures["serving_default"]
    spec = serve.structured_input_signature[1]["labels"]
    served = serve(images=x, labels=tf.cast(y if y.ndim == spec.shape.rank else y[..., None], spec.dtype))
    assert loaded and any(np.shape(part) == x.shape and np.allclose(part, expected) for part in served.values())


@pytest.mark.parametrize("how", ["loss", "adversarial"])
def test_training_improves_the_metric(case, how):
    task, model, x, y = case
    if how == "loss":
        (learner := model).compile(keras.optimizers.Adam(0.05), tfadv.HoudiniLoss(task))
    else:
        (learner := tfadv.AdversarialTraining(model, tfadv.Houdini(model, task, **BUDGET))).compile(
            keras.optimizers.Adam(0.05)
        )
    learner.fit(x, y, batch_size=16, epochs=40, verbose=0)
    value = next(iter(tfadv.Scorer(model, task)(x, y).values()))
    assert value > 0.75 if task.higher_is_better else value < 0.3, value
