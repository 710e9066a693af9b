import stat

import keras
import numpy as np
import pytest
from keras import layers

import tfadv

pytestmark = pytest.mark.usefixtures("unoptimised")

BUDGET = {"epsilon": 0.1, "value_range": (0, 1)}
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
X, Y = np.random.default_rng(0).uniform(0, 1, (4, 8, 8, 3)).astype("f"), np.arange(4) % 2


def network():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Normalization(), layers.Flatten(), layers.Dense(2)])
    model.layers[0].adapt(X)
    return model


def hardening(model, holds=None):
    made = tfadv.AdversarialTraining(model, tfadv.FGSM(holds, **BUDGET) if holds else tfadv.Noise(**BUDGET))
    made.attack.epsilon = 0  # Noise would differ from one training step to the next.
    made.compile(keras.optimizers.SGD(0.0), LOSS)
    return made


def generator(model, holds=None):
    made = tfadv.Generator(attack=tfadv.FGSM(holds or model, **BUDGET), size=8, width=4, **BUDGET)
    made.compile(keras.optimizers.SGD(0.0))
    return made


CALLS = {
    "fit": lambda made: made.fit(X, Y, shuffle=False, validation_data=(X, Y), verbose=0).history,
    "evaluate": lambda made: made.evaluate(X, Y, verbose=0, return_dict=True),
    "train_on_batch": lambda made: made.train_on_batch(X, Y, return_dict=True),
    "test_on_batch": lambda made: made.test_on_batch(X, Y, return_dict=True),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("make", [hardening, generator])
def test_a_call_sees_the_model_as_it_is_now(make, call, tmp_path):
    def result(made):
        made.reset_metrics()  # In Keras 3.13, `train_on_batch` and `test_on_batch` return running means.
        return np.ravel(list(CALLS[call](made).values()))

    model = network()
    model.save_weights(tmp_path / "first.weights.h5")
    made = make(model)
    first = result(made)
    model.layers[0].adapt(X / 3)
    assert result(made) == pytest.approx(result(make(model))) != first
    model.load_weights(tmp_path / "first.weights.h5")
    assert result(made) == pytest.approx(first)


def test_fit_and_evaluate_trace_once_each_and_batches_share_a_trace():
    traces, model = [], network()
    model.add(layers.Lambda(lambda x: traces.append(1) or x, (2,)))
    made = hardening(model)

    def count(call, *args, **kwargs):
        traces.clear()
        call(X, Y, *args, **kwargs)
        return len(traces)

    options = {"validation_data": (X, Y), "verbose": 0}
    assert count(made.fit, epochs=1, **options) == count(made.fit, epochs=3, **options) == 2
    assert [count(made.evaluate, verbose=0) for _ in range(2)] == [1, 1]
    assert [count(made.train_on_batch) for _ in range(3)][1:] == [0, 0]


def test_predict_follows_the_model_and_the_budget():
    model = network()
    hardened, attack = hardening(model), generator(model)
    hardened.predict_on_batch(X), attack.predict_on_batch(X)
    model.layers[0].adapt(X / 3)
    attack.epsilon = 0.01
    np.testing.assert_allclose(hardened.predict_on_batch(X), model(X), atol=1e-5)
    np.testing.assert_allclose(attack.predict_on_batch(X), attack(X), atol=1e-5)


@pytest.mark.parametrize("make", [hardening, generator])
def test_a_refused_save_leaves_the_old_file(make, tmp_path):
    model = network()
    made = make(model, lambda x: model(x))
    (path := tmp_path / "old.keras").write_text("old")
    with pytest.raises(ValueError, match="Cannot save"):
        made.save(path)
    with pytest.raises(ValueError, match="Cannot save"):
        made.fit(X, Y, callbacks=[keras.callbacks.ModelCheckpoint(path)], verbose=0)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("broken", ["keras.layers.Conv2D.save_own_variables", "shutil.copyfileobj"])
@pytest.mark.parametrize(("method", "name"), [("save", "old.keras"), ("save_weights", "old.weights.h5")])
def test_a_failed_save_leaves_the_old_file(broken, method, name, tmp_path, monkeypatch):
    def fail(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(broken, fail)
    (path := tmp_path / name).write_text("old")
    with pytest.raises(OSError, match="No space"):
        getattr(generator(network()), method)(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_saving_keeps_links_permissions_and_the_options_of_keras(tmp_path, monkeypatch):
    made = generator(network())
    (real := tmp_path / "real.keras").touch(0o600)
    (link := tmp_path / "link.keras").symlink_to(real)
    monkeypatch.setattr("builtins.input", lambda _: "n")
    made.save(link, overwrite=False)
    assert not real.read_bytes()
    made.save(link)
    made.save(tmp_path / "folder", zipped=False)
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o600
    for path in (real, tmp_path / "folder"):
        np.testing.assert_equal(keras.saving.load_model(path).get_weights(), made.get_weights())
