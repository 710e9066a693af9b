import base64
import logging
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tests.victims.quantise import export
from tests.victims.stand_in_server import PATH, StandIn
from tfadv.victims import endpoint
from tfadv.victims.victim import Victim

X = np.random.default_rng(0).normal(size=(10, 3)).astype("f")


@pytest.fixture(scope="module")
def doubler(tmp_path_factory):
    return export(lambda x: 2 * x, [tf.TensorSpec([None, 3], name="x")], tmp_path_factory.mktemp("doubler"))


@pytest.fixture
def server(doubler):
    with StandIn(doubler) as server:
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    monkeypatch.setattr(endpoint.time, "sleep", (pauses := []).append)
    return pauses


def test_rows_go_once_in_batches_over_one_connection(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.removesuffix(PATH))  # A proxy would be sent the whole URL as the path.
    model = tfadv.Endpoint(server.url, batch_size=4)
    x = np.asfortranarray(X.copy())
    x[0] = np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(model(x), 2 * x, strict=True)
    assert model(X[:0]).shape == (0, 3)
    assert (server.rows, server.connections, [path for path, _ in server.requests]) == (10, 1, [PATH] * 3)


def test_a_victim_calls_it_from_python_and_from_threads(server):
    model = tfadv.load_model(server.url)
    with pytest.raises(TypeError, match="cannot be traced"):
        tf.function(model, autograph=False)(X)
    assert model.is_remote and not server.requests
    victim = Victim(model)
    victim.prepare(X[:2])
    assert (victim.reveals, victim.name, server.rows) == ("scores", server.url, 2)
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(model, X[:, None])), 2 * X[:, None])


def test_named_inputs_take_the_types_that_the_server_asks_for(tmp_path):
    def table(pixel, price, town):
        return {"sum": tf.cast(pixel, tf.float32) + price, "label": tf.strings.length(town), "text": town[:, None]}

    dtypes = {"pixel": tf.uint8, "price": tf.float32, "town": tf.string}
    with StandIn(
        export(table, [tf.TensorSpec([None], kind, name) for name, kind in dtypes.items()], tmp_path)
    ) as server:
        model = tfadv.load_model(server.url)
        inputs = {"pixel": np.float32([1.6, 300, -4]), "price": np.array([0, 0, 2**25])}
        for town in (np.array(["a", "é", ""]), np.array([b"a", "é".encode(), b""], object)):
            answer = model({**inputs, "town": town})
            assert {name: one.tolist() for name, one in answer.items()} == {"sum": [2, 255, 2**25], "label": [1, 2, 0]}
        assert (answer["label"].dtype, server.rows, len(server.requests)) == (np.int64, 6, 4)
        with pytest.raises(ValueError, match="not of expected type: string"):
            model({**inputs, "town": np.zeros(3)})


def test_class_indices_of_an_integer_model_reveal_labels(tmp_path):
    with StandIn(export(lambda x: tf.argmax(x, 1), [tf.TensorSpec([None, 2], tf.uint8, "x")], tmp_path)) as server:
        victim = Victim(tfadv.load_model(server.url))
        victim.prepare(x := np.float32([[256, 3], [1.4, 1.6]]))
        assert (victim.reveals, victim(x).numpy().tolist()) == ("labels", [0, 1])


def test_passing_failures_are_retried_with_longer_pauses(server, pauses):
    server.drop()
    server.fail(503)
    server.reply(b"", 429, {"Retry-After": "7"})
    np.testing.assert_array_equal(tfadv.Endpoint(server.url)(X), 2 * X)
    assert (pauses, server.rows) == ([0.5, 1, 7], 10)


def test_a_lost_connection_is_an_error_from_which_it_recovers(server):
    model = tfadv.Endpoint(server.url, retries=2)
    server.stop_after = 0
    with pytest.raises(ConnectionError, match="3 attempts"):
        model(X)
    server.stop_after = None
    server.fail(500, "Out of memory", times=3)
    with pytest.raises(ConnectionError, match="500: Out of memory"):
        model(X)
    server.hang()
    with pytest.raises(ConnectionError, match=r"timeout of 0\.05 s"):
        tfadv.Endpoint(server.url, timeout=0.05, retries=0)(X)
    np.testing.assert_array_equal(model(X), 2 * X)


def test_bad_answers_are_explained_and_not_retried(server, monkeypatch):
    model = tfadv.Endpoint(server.url)
    model(X[:2])
    monkeypatch.setattr(endpoint, "_MOST_BYTES", 2**20)
    cases = [
        ({"error": "No\nsuch\x1b model"}, 404, r"\(404\): No such model"),
        (b"<html>Log in</html>", 200, "not JSON: <html>Log in"),
        ({"outputs": [1, 2]}, 200, "no list"),
        ({"predictions": [[1.0]]}, 200, "2 rows with 1"),
        ({"predictions": [[1.0], [2.0]]}, 200, r"from \(3,\) to \(1,\)"),
        ({"predictions": [[1.0], [2.0, 3.0]]}, 200, "differ in shape"),
        ({"predictions": ["cat", None]}, 200, "scores or class indices"),
        (b" " * 2**21, 200, "over 1 MiB"),
    ]
    for body, status, message in cases:
        server.reply(body, status)
        with pytest.raises(ValueError, match=message):
            model(X[:2])
    assert len(server.requests) == 1 + len(cases)
    np.testing.assert_array_equal(model(X), 2 * X)
    with pytest.raises(ValueError, match='"other" not found'):
        tfadv.Endpoint(server.url, signature="other")(X)


def test_a_redirect_is_neither_followed_nor_shown(server):
    server.redirect(f"{server.url}?elsewhere")
    with pytest.raises(ValueError, match="redirect") as caught:
        tfadv.Endpoint(server.url)(X)
    assert "elsewhere" not in str(caught.value) and len(server.requests) == 1


def test_credentials_are_sent_and_never_shown(server, caplog, recwarn):
    caplog.set_level(logging.DEBUG)
    url = server.url.replace("//", "//alice:hunter%2F2@") + "?key=sesame%2Bopen"
    model = tfadv.Endpoint(url, headers={"X-Key": "Bearer swordfish-0123456789"}, retries=0)
    model(X)
    path, headers = server.requests[0]
    token = base64.b64encode(b"alice:hunter/2").decode()
    assert (path, headers["Authorization"]) == (f"{PATH}?key=sesame%2Bopen", f"Basic {token}")
    echo = f"Denied {path} {headers} alice hunter/2 sesame+open swordfish-01..."
    server.fail(403, echo)
    server.fail(503, echo)
    server.reply(echo.encode(), headers={f"malformed {echo}": ""})
    server.drop()
    shown = [model.name, repr(model)]
    for _ in range(4):
        with pytest.raises((ValueError, ConnectionError)) as caught:
            model(X)
        assert caught.value.__context__ is None
        shown += traceback.format_exception_only(caught.value)
    text = " ".join([*shown, caplog.text, *(str(one.message) for one in recwarn)])
    assert "Denied" in text
    assert not [secret for secret in ("alice", "hunter", "sesame", "swordfish", token) if secret in text]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://me:hunter@127.0.0.1/v1/models/m:classify", "must end in ':predict'"),
        ("grpc://me:hunter@127.0.0.1:8500", "must start with http"),
        ("http://me:hunter/2@127.0.0.1/v1/models/m:predict", "malformed"),
        ("me:hunter@127.0.0.1:8501/v1/models/m:predict", "neither a local file"),
    ],
)
def test_other_urls_are_explained_without_being_quoted(url, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message) as caught:
        tfadv.load_model(url)
    assert "hunter" not in str(caught.value) and caught.value.__context__ is None


def test_a_bad_header_is_refused_without_being_quoted(server):
    with pytest.raises(ValueError, match="line break") as caught:
        tfadv.Endpoint(server.url, headers={"X-Key": "hunter\n"})
    assert "hunter" not in str(caught.value)
