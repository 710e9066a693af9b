import jiwer
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfadv
from tfadv.tasks import Speech

pytestmark = pytest.mark.usefixtures("unoptimised")

TOKENS = "_ABC "
RANGE = {"value_range": (-1, 1)}


def listen(waveform):
    """Each run of five samples is one frame's scores."""
    return 20 * tf.reshape(waveform, (tf.shape(waveform)[0], -1, 5))


def say(frames, tokens=TOKENS):
    return np.eye(5, dtype="f")[[tokens.index(token) for token in frames]].ravel() / 4


SCORER = tfadv.Scorer(listen, Speech(TOKENS))
sentences = st.lists(st.text("ABC", min_size=1, max_size=3), max_size=4).map(" ".join)


@given(st.lists(st.tuples(sentences.filter(bool), sentences), min_size=1, max_size=3))
def test_error_rates_equal_jiwers(pairs):
    truths, heard = map(list, zip(*pairs, strict=True))
    audio = np.stack([say("_".join(text).ljust(32, "_")) for text in heard])
    assert SCORER.predict(audio) == heard
    assert SCORER(audio, truths) == pytest.approx({"wer": jiwer.wer(truths, heard), "cer": jiwer.cer(truths, heard)})


def test_the_loss_equals_tensorflows_dense_ctc(rng):
    task, logits = Speech(TOKENS), rng.normal(size=(2, 12, 5)).astype("f")
    outputs = task.run(lambda _: tf.constant(logits), None)
    expected = tf.nn.ctc_loss([[1, 1, 4, 2], [3, 0, 0, 0]], logits, [4, 1], [12, 12], False, blank_index=0)
    np.testing.assert_allclose(
        task.loss(outputs, task.read_labels(tf.constant(["aa  b ", "C"]), outputs)), expected, 1e-4
    )


@pytest.mark.parametrize("kind", [tfadv.Houdini, tfadv.PGD])
@pytest.mark.parametrize(
    ("order", "task"), [(TOKENS, Speech(TOKENS)), ("AB_ C", Speech("AB?|C", 2)), ("ABC _", Speech("ABC ", -1))]
)
def test_both_directions_with_any_blank_and_untouched_padding(kind, order, task, tmp_path):
    audio, lengths = tfadv.audio.pad([say("_A__B_ _C__C__A_", order), say("B__A__C___", order)])
    audio[1, lengths[1] :] = 0.5
    attack, scorer = kind(listen, task, epsilon=0.3, **RANGE), tfadv.Scorer(listen, task)
    truths, targets = ["AB CCA", "BAC"], ["CAB B", "A A"]
    assert scorer.predict(audio, lengths=lengths) == truths
    assert scorer(attack(audio, truths, lengths=lengths), truths, lengths=lengths)["wer"] >= 1
    attacked = attack(audio, target=targets, lengths=lengths).numpy()
    assert scorer.predict(attacked, lengths=lengths) == targets
    np.testing.assert_array_equal(attacked[1, lengths[1] :], 0.5)
    for name in ("clip.wav", "clip.FLAC"):
        tfadv.audio.write_audio(tmp_path / name, attacked[0])
        np.testing.assert_array_equal(tfadv.audio.read_audio(tmp_path / name), attacked[0])


def test_houdini_splits_words_to_pass_a_wer_of_one():
    audio = say("A__B__C__A__B")[None]
    assert SCORER(tfadv.Houdini(listen, Speech(TOKENS), epsilon=0.2, **RANGE)(audio), ["ABCAB"])["wer"] >= 4


def test_a_spectrogram_model_of_fixed_length_with_huge_scores_is_attacked_and_saved(tmp_path):
    model = keras.Sequential([keras.Input((8, 5)), keras.layers.Rescaling(2000)])
    frames, task = say("A__B____").reshape(1, 8, 5), Speech(TOKENS)
    outer = keras.Sequential([keras.Input((8, 5)), tfadv.Houdini(model, task, epsilon=0.2, **RANGE)])
    outer.save(tmp_path / "attack.keras")
    attacked = keras.saving.load_model(tmp_path / "attack.keras").layers[0](frames, target="CA", lengths=[6])
    assert tfadv.Scorer(model, task).predict(attacked) == ["CA"]
    np.testing.assert_array_equal(attacked[:, 6:], frames[:, 6:])


@pytest.mark.parametrize(
    ("target", "message"), [("AAB", "needs 4 frames of 3"), ("A!", "!.*vocabulary"), (3, "strings|string")]
)
def test_impossible_targets_are_explained(target, message):
    with pytest.raises(ValueError, match=message):
        tfadv.Houdini(listen, Speech(TOKENS), epsilon=0.2, **RANGE)(say("A_B")[None], target=[target])


@pytest.mark.parametrize("labels", [["", "AB"], ["", ""]])
def test_an_empty_transcript_is_all_blanks(labels, rng):
    task, clips = Speech(TOKENS), rng.uniform(-0.1, 0.1, (2, 20)).astype("f")
    outputs = task.run(listen, tf.constant(clips))
    loss = task.loss(outputs, task.read_labels(tf.constant(labels), outputs))
    np.testing.assert_allclose(loss[0], -np.sum(outputs[0, :, -1]), rtol=1e-5)
    silenced = tfadv.Houdini(listen, task, epsilon=0.3, value_range=(-1, 1))(clips, target=labels)
    assert SCORER.predict(silenced) == labels
