import numpy as np
import pytest

from tfadv.data import read


@pytest.fixture(autouse=True)
def clips(put):
    for i in range(3):
        put(f"1/2/1-2-{i}.flac")


def test_transcripts(put, tmp_path):
    source = put("1/2/1-2.trans.txt", "\ufeff1-2-0 HELLO  THERE \r\n\r\n1-2-1\tIT'S ME")
    dataset = read(tmp_path)
    assert (dataset.kind, dataset.value_range, len(read(source))) == ("speech", (-1, 1), 2)
    assert {name: text for name, _, text in dataset} == {"1/2/1-2-0.flac": "HELLO THERE", "1/2/1-2-1.flac": "IT'S ME"}
    assert "1-2-2.flac" in dataset.notes[0]
    x = next(iter(dataset)).x
    assert (x.shape, x.dtype) == ((1600,), np.float32)
    np.testing.assert_allclose(x[100:-100], 0.25, atol=1e-3)
    for shape, message in (((1000,), "Split the clip"), ((None, 80), "waveforms")):
        with pytest.raises(ValueError, match=message):
            list(dataset.for_model(shape, 32))


@pytest.mark.parametrize(
    ("line", "message"), [("1-2-9 X", "no audio file"), ("1-2-1", "no transcript"), ("1-2-0 B", "another transcript")]
)
def test_faults_name_the_line(put, tmp_path, line, message):
    put("1/2/1-2.trans.txt", f"1-2-0 A\n{line}\n")
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        read(tmp_path)


def test_a_clip_without_speech_has_an_empty_transcript(put):
    dataset = read(put("1/2/1-2.trans.txt", "1-2-0 \n1-2-1 A\n"))
    assert {name: text for name, _, text in dataset} == {"1-2-0.flac": "", "1-2-1.flac": "A"}


def test_librispeech(data):
    assert len(read(data / "librispeech")) == 83


def test_accents_that_macos_splits_off_are_joined(put):
    for source in (put("1/2/1-2.trans.txt", "1-2-0 CAFE\u0301"), put("1/2/a.csv", "1-2-0.flac,CAFE\u0301")):
        assert read(source, "speech").entries[0].label == "CAFÉ"
