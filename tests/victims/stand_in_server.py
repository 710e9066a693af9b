"""A stand-in for TF Serving on 127.0.0.1, which serves a SavedModel by the REST protocol for `:predict`."""

import base64
import collections
import contextlib
import http.server
import json
import threading

import numpy as np
import tensorflow as tf

PATH = "/v1/models/model:predict"


class StandIn:
    """Serves the SavedModel in `folder` at `url`, inside a `with` block.

    Attributes:
        rows: how many rows the model has run on.
        requests: the path and the headers of each request.
        connections: how many have been accepted.
        stop_after: once it has had this many requests, it drops all others unanswered. `None` brings it back.
    """

    def __init__(self, folder, stop_after=None):
        self.model, self.stop_after = tf.saved_model.load(str(folder)), stop_after
        self.rows, self.connections, self.requests = 0, 0, []
        self.faults, self.lock, self.closing = collections.deque(), threading.Lock(), threading.Event()

    def __enter__(self):
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self.url = f"http://127.0.0.1:{self._server.server_port}{PATH}"
        threading.Thread(target=self._server.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def reply(self, body, status=200, headers=None, times=1):
        """Answers the next requests with these bytes, or with this value as JSON."""
        self.faults.extend([(status, body, headers or {})] * times)

    def fail(self, status=503, error="The server is busy.", times=1):
        self.reply({"error": error}, status, times=times)

    def redirect(self, target, status=307):
        self.reply(f"Moved to {target}".encode(), status, {"Location": target})

    def hang(self, times=1):
        self.faults.extend(["hang"] * times)

    def drop(self, times=1):
        self.faults.extend(["drop"] * times)

    def predict(self, request):
        name = request.get("signature_name") or "serving_default"
        if name not in self.model.signatures:
            raise ValueError(f'Serving signature name: "{name}" not found in signature def')
        function = self.model.signatures[name]
        specs = function.structured_input_signature[1]
        if ("instances" in request) == ("inputs" in request):
            raise ValueError("Missing 'inputs' or 'instances' key")
        in_rows = "instances" in request
        given = request["instances" if in_rows else "inputs"]
        is_named = _is_named(given[0] if in_rows else given)
        if not is_named and len(specs) > 1:
            raise ValueError("instances is a plain list, but expecting list of objects as multiple input tensors")
        if is_named and set(given[0] if in_rows else given) != set(specs):
            raise ValueError(f"JSON object: keys must be equal to: {','.join(sorted(specs))}")
        inputs = {}
        for key, spec in specs.items():
            column = given if not is_named else [row[key] for row in given] if in_rows else given[key]
            place = f"Failed to process element: 0 {f'key: {key} ' * is_named}of 'instances' list. Error: "
            inputs[key] = _tensor(column, spec.dtype, f"{place}INVALID_ARGUMENT: " * in_rows)
        outputs = {key: value.numpy().tolist() for key, value in function(**inputs).items()}
        with self.lock:
            self.rows += len(next(iter(inputs.values())))
        if len(outputs) == 1:
            (outputs,) = outputs.values()
        elif in_rows:
            outputs = [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
        return {"predictions" if in_rows else "outputs": outputs}


def _is_named(value):
    return isinstance(value, dict) and list(value) != ["b64"]


def _tensor(column, dtype, place):
    """Is as strict as TF Serving: 1.0 is no integer, true is no number, and a large integer is no float."""
    values = np.array(column, object)
    kinds = {"string": (str, dict), "bool": (bool,)}.get(dtype.name, (int,) if dtype.is_integer else (int, float))
    name = {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name)
    found = set(map(type, values.flat))
    if not found <= set(kinds):
        value = next(one for one in values.flat if type(one) not in kinds)
        kind = {str: "String", bool: str(value), list: "Array", dict: "Object"}.get(type(value), "Number")
        raise ValueError(f"{place}JSON Value: {json.dumps(value)} Type: {kind} is not of expected type: {name}")
    if name == "float" and int in found:
        for value in values.flat:
            if type(value) is int and abs(value) >= 2**24:
                raise ValueError(f"{place}Cannot convert JSON value: {value} to float without loss of precision.")
    if dtype == tf.string:
        texts = [base64.b64decode(one["b64"]) if isinstance(one, dict) else one.encode() for one in values.flat]
        return tf.constant(texts, shape=values.shape)
    return tf.constant(np.array(column).astype(dtype.as_numpy_dtype))


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.stand_in.lock:
            self.server.stand_in.connections += 1
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        owner = self.server.stand_in
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with owner.lock:
            owner.requests.append((self.path, dict(self.headers)))
            is_stopped = owner.stop_after is not None and len(owner.requests) > owner.stop_after
            fault = "drop" if is_stopped or owner.closing.is_set() else owner.faults and owner.faults.popleft()
        if fault == "hang":
            owner.closing.wait()
        if fault in ("hang", "drop"):
            self.close_connection = True
        elif fault:
            self.answer(*fault)
        elif self.command != "POST" or self.path.partition("?")[0] != PATH:
            self.answer(404, {"error": f"Servable not found for request: {self.path}"}, {})
        else:
            try:
                self.answer(200, owner.predict(json.loads(body)), {})
            except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
                self.answer(400, {"error": str(error)}, {})

    do_GET = do_POST

    def answer(self, status, body, headers):
        body = body if isinstance(body, bytes) else json.dumps(body, default=bytes.decode).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Prints nothing, since a request's line may hold a test's credentials."""
