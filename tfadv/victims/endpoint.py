"""A model behind TF Serving's REST API."""

import base64
import contextlib
import json
import re
import ssl
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

import numpy as np
import orjson
import urllib3

from tfadv.core.arguments import amount, whole_number
from tfadv.victims.array_models import ArrayModel, Arrays, is_text, joined, stored_as
from tfadv.victims.credentials import Censor, unlogged

URL_FORM = "Give TF Serving's REST URL, such as http://HOST:8501/v1/models/NAME:predict."

_MOST_BYTES = 2**28
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
# With these words, TF Serving refuses a value of the wrong type before it runs the model.
_WRONG_TYPE = re.compile(
    r"Failed to process element: \d+ (?:key: (?P<name>.{1,500}?) )?of 'instances' list.{0,500}?"
    r"(?:is not of expected type:|Cannot convert JSON value: \S+ to) (?P<type>u?int(?:8|16|32|64)|bool|float|double)\b"
)


class Endpoint(ArrayModel):
    """A model behind TF Serving's REST API, as a function of NumPy arrays.

    Only `url` is called: no redirect is followed, and no proxy is used. A connection that stays lost raises
    `ConnectionError`, and a refusal or a malformed answer raises `ValueError`. No message holds a credential.

    Args:
        url: such as `http://localhost:8501/v1/models/NAME:predict`. A `user:password@` in it is sent as basic
            authentication, and a query string is sent as it is.
        headers: sent with each request, such as `{"Authorization": "Bearer ..."}`.
        timeout: the seconds that one request may take.
        retries: how often a request is repeated after a lost connection, a timeout, or the status 429 or 5xx.
        batch_size: the most rows in one request.
        signature: the SavedModel's signature, if it is not `serving_default`.
    """

    is_remote = True

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float = 60.0,
        retries: int = 4,
        batch_size: int = 64,
        signature: str | None = None,
    ) -> None:
        self.timeout, self.retries = amount("timeout", timeout), whole_number("retries", retries, 0)
        self.batch_size, self.signature = whole_number("batch_size", batch_size, 1), signature
        if not self.timeout:
            raise ValueError("timeout must be above 0.")
        parts, given = _checked_url(url), _checked_headers(headers or {})
        login, _, host = parts.netloc.rpartition("@")
        if login:
            if "Authorization" in given:
                raise ValueError("Give either user:password in the URL or an Authorization header, not both.")
            pair = unquote_to_bytes(login if ":" in login else f"{login}:")
            given["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self.name, self.input_specs = f"{parts.scheme}://{host}{parts.path}", {}
        self._censor = Censor([login, parts.query, *given.values()])
        given.setdefault("Content-Type", "application/json")
        self._headers, self._target = given, parts.path + (f"?{parts.query}" if parts.query else "")
        self._pool = urllib3.connection_from_url(self.name, maxsize=8, retries=False)
        self._dtypes: dict[str | None, np.dtype] = {}  # These are the input types that the server has asked for.
        self._shapes: dict[frozenset, dict] = {}  # These are the outputs' shapes for each shape of the inputs.

    def _answer(self, inputs: Arrays, rows: int) -> Arrays:
        key = frozenset((name, values.shape[1:]) for name, values in inputs.items())
        parts = []
        for start in range(0, rows, self.batch_size):
            batch = {name: values[start : start + self.batch_size] for name, values in inputs.items()}
            parts.append(self._read(self._predict(batch), min(self.batch_size, rows - start)))
            shapes = {name: values.shape[1:] for name, values in parts[-1].items()}
            if shapes != (before := self._shapes.setdefault(key, shapes)):
                was, now = (self._censor(str(one.get(None, one))) for one in (before, shapes))
                raise ValueError(f"{self.name} changed the shape of its answer for each row from {was} to {now}.")
        if not parts:
            return {name: np.zeros((0, *shape)) for name, shape in self._shapes.get(key, {None: ()}).items()}
        return joined(parts)

    def _predict(self, inputs: Arrays) -> bytes:
        """Sends one batch. If the server names another type for an input, the batch is sent again in that type."""
        dtypes = dict(self._dtypes)
        corrected = set()
        while True:
            status, body = self._post(_encoded(inputs, dtypes, self.signature))
            if 200 <= status < 300:
                return body
            if 300 <= status < 400:
                raise ValueError(
                    f"{self.name} answered with a redirect ({status}), which is not followed. "
                    "Give the final URL, and check whether it needs a login."
                )
            reason = _reason(body)
            wrong = _WRONG_TYPE.search(reason[:2000]) if status == 400 else None
            name = wrong["name"] if wrong else None
            if not wrong or name in corrected or name not in inputs or is_text(inputs[name]):
                raise ValueError(f"{self.name} refused the request ({status}): {self._censor(reason)}")
            corrected.add(name)
            dtypes[name] = self._dtypes[name] = np.dtype("float32" if wrong["type"] == "float" else wrong["type"])

    def _post(self, request: bytes) -> tuple[int, bytes]:
        """Returns the first answer that is not a passing failure."""
        for attempt in range(self.retries + 1):
            pause = _FIRST_PAUSE * 2 ** min(attempt, 10)
            try:
                with unlogged():
                    status, wait, body = self._exchange(request)
            # The error is raised outside this block, so that the library's own is not chained to it.
            except (urllib3.exceptions.HTTPError, OSError) as error:
                cause = self._censor(str(error))
                if isinstance(error, TimeoutError | urllib3.exceptions.ReadTimeoutError):
                    cause = f"no answer came within the timeout of {self.timeout:g} s"
                if any(isinstance(one, ssl.SSLCertVerificationError) for one in error.args):
                    break
            else:
                if status != 429 and status < 500:
                    return status, body
                cause, pause = f"it answered {status}: {self._censor(_reason(body))}", max(pause, wait)
            if attempt < self.retries:
                time.sleep(min(pause, _LONGEST_PAUSE))
        raise ConnectionError(f"{self.name} failed after {attempt + 1} attempt{'s' * (attempt > 0)}: {cause}")

    def _exchange(self, request: bytes) -> tuple[int, float, bytes]:
        """One request. Returns the status, the seconds that the server asks to wait, and the body."""
        deadline = time.monotonic() + self.timeout
        response = self._pool.urlopen(
            "POST",
            self._target,
            request,
            self._headers,
            redirect=False,
            timeout=urllib3.Timeout(total=self.timeout),
            preload_content=False,
        )
        chunks, size = [], 0
        try:
            while chunk := response.read1(2**20, decode_content=True):
                chunks.append(chunk)
                if (size := size + len(chunk)) > _MOST_BYTES:
                    raise ValueError(f"The answer of {self.name} is over {_MOST_BYTES >> 20} MiB. Lower batch_size.")
                if time.monotonic() > deadline:
                    raise TimeoutError
        finally:
            response.close()  # A connection whose answer was read to the end is back in the pool, and stays open.
            response.release_conn()
        wait = response.headers.get("Retry-After", "")
        return response.status, float(wait) if wait.isdecimal() else 0, b"".join(chunks)

    def _read(self, body: bytes, rows: int) -> Arrays:
        answer = _decoded(body)
        found = answer.get("predictions") if isinstance(answer, dict) else None
        if not isinstance(found, list):
            fault = "is not JSON" if answer is None else 'has no list of "predictions"'
            raise ValueError(f"The answer of {self.name} {fault}: {self._censor(_reason(body))}")
        if len(found) != rows:
            raise ValueError(f"{self.name} answered {rows} rows with {len(found)}.")
        columns: dict[Any, list] = {None: found}
        if all(isinstance(row, dict) and row.keys() == found[0].keys() for row in found):
            columns = {name: [row[name] for row in found] for name in found[0]}
        outputs = {}
        for name, column in columns.items():
            with contextlib.suppress(ValueError):  # NumPy refuses rows of different shapes.
                outputs[name] = np.array(column)
            if name not in outputs:
                raise ValueError(f"The rows that {self.name} answered differ in shape.")
        outputs = {name: values for name, values in outputs.items() if values.dtype.kind in "biuf"}
        if not outputs:
            raise ValueError(f"{self.name} must answer with scores or class indices; got {self._censor(_reason(body))}")
        return outputs


def _checked_url(url: str) -> SplitResult:
    """No message quotes the URL, because the credentials in a malformed one cannot be found."""
    parts = None
    with contextlib.suppress(ValueError, AttributeError):
        split = urlsplit(url.strip())
        if split.hostname and split.port != 0 and "@" not in split.path and urllib3.util.parse_url(url.strip()):
            parts = split
    if parts is None:
        raise ValueError(f"The URL is malformed. {URL_FORM} Percent-encode any / ? # or @ in a password.")
    if parts.scheme not in ("http", "https"):
        raise ValueError(f"The URL must start with http:// or https://. {URL_FORM} For gRPC, pass a function.")
    if not parts.path.lower().endswith(":predict"):
        raise ValueError(
            f"The URL's path must end in ':predict'. {URL_FORM} For ':classify', ':regress' or another API, "
            "pass a function that calls it and returns the scores."
        )
    return parts


def _checked_headers(headers: Mapping[str, str]) -> urllib3.HTTPHeaderDict:
    """Refuses here what the HTTP library would refuse later with the value in its message."""
    if not isinstance(headers, Mapping) or not all(isinstance(one, str) for pair in headers.items() for one in pair):
        raise TypeError("headers must be a dict of strings.")
    if not all(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) for name in headers):
        raise ValueError("A header's name must be one word, such as 'Authorization'.")
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise ValueError("A header's value must be printable ASCII. Does one end in a line break?")
    return urllib3.HTTPHeaderDict(headers)


def _encoded(inputs: Arrays, dtypes: Mapping[Any, np.dtype], signature: str | None) -> bytes:
    """The request in the row format. Only in that one does the server name the input that has the wrong type."""
    columns = {name: _column(values, dtypes.get(name)) for name, values in inputs.items()}
    rows = columns.get(None)
    if rows is None:
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    request = {"signature_name": signature} if signature else {}
    return orjson.dumps({**request, "instances": rows}, _bytes_as_json, orjson.OPT_SERIALIZE_NUMPY)


def _column(values: np.ndarray, dtype: np.dtype | None) -> Any:
    if is_text(values):
        return values.tolist()
    if dtype is None:
        dtype = values.dtype if values.dtype.kind in "biu" or values.dtype == np.float64 else np.dtype(np.float32)
    values = stored_as(values, dtype.newbyteorder("="))
    if np.isfinite(values).all():
        return values
    # TF Serving reads NaN and Infinity as the standard library writes them, where orjson would write null.
    return [orjson.Fragment(json.dumps(row)) for row in values.tolist()]


def _bytes_as_json(value: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(value).decode()}


def _decoded(body: bytes) -> Any:
    """Returns `None` for what is not JSON. Only the slower parser reads NaN and Infinity."""
    for parse in (orjson.loads, json.loads):
        with contextlib.suppress(ValueError, RecursionError):
            return parse(body)
    return None


def _reason(body: bytes) -> str:
    answer = _decoded(body)
    error = answer.get("error") if isinstance(answer, dict) else None
    return error if isinstance(error, str) else body.decode(errors="replace") or "(no text)"
