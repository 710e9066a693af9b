import numpy as np

import tfadv
from tests.zoo.record_originals import RECORD, clips


def test_logits_and_transcripts_equal_the_originals_and_houdini_changes_them(data):
    model, task, record = tfadv.zoo.load("wav2vec2"), tfadv.zoo.task("wav2vec2"), np.load(RECORD)
    recordings = clips(data)
    name, clip = next(iter(recordings.items()))
    np.testing.assert_allclose(model.predict_on_batch(clip[None])[0, ::10], record[name], atol=0.02)
    audio, lengths = tfadv.audio.pad(list(recordings.values()))
    scorer = tfadv.Scorer(model, task)
    heard = scorer.predict(audio, lengths=lengths)
    assert heard == [record[f"{name}-text"] for name in recordings]

    houdini = tfadv.Houdini(model, task, epsilon=clip.std() / 30, value_range=(-1, 1), steps=10)
    assert scorer(houdini(clip[None], heard[:1]), heard[:1])["wer"] >= 0.4
