"""Keeps an endpoint's credentials out of messages and logs."""

import contextlib
import contextvars
import html
import json
import logging
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus, unquote, unquote_plus

_PIECE = 8  # Any run of this many characters of a secret is hidden, since a server may echo only a part.
_LONGEST = 600

_is_quiet = contextvars.ContextVar("is_quiet", default=False)
for _module in ("connection", "connectionpool", "response", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda record: not _is_quiet.get())


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """Drops what urllib3 logs in this thread, which includes the query string and malformed headers."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


class Censor:
    """Makes text from a server fit for a message: short, printable, and without any of the `secrets`."""

    def __init__(self, secrets: Iterable[str]) -> None:
        words = {word for secret in secrets for word in (secret, *re.split(r"[\s&;=,:\"]+", secret))}
        words = {decode(word) for word in words for decode in (str, unquote, unquote_plus)}
        spellings = (str, quote, quote_plus, html.escape, lambda word: json.dumps(word)[1:-1].replace("/", "\\/"))
        words = {_printable(spell(word)) for word in words for spell in spellings} - {""}
        pieces = {word[start : start + _PIECE] for word in words for start in range(max(len(word) - _PIECE, 0) + 1)}
        # A value such as the 1 of "v=1" is hidden only where it stands alone.
        patterns = [
            re.escape(piece) if len(piece) > 3 else rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])"
            for piece in sorted(pieces, key=len, reverse=True)
        ]
        self._pattern = f"(?i)(?=({'|'.join(patterns)}))" if patterns else None

    def __call__(self, text: str) -> str:
        # TF Serving quotes the input that it refuses, and gives the reason after it.
        text = _printable(_shortened(text, 4 * _LONGEST))
        characters = list(text)
        for found in re.finditer(self._pattern, text) if self._pattern else ():
            characters[slice(*found.span(1))] = "\0" * len(found[1])
        return _shortened(re.sub("\0+", "***", "".join(characters)), _LONGEST)


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} ... {text[-length // 2 :]}"
