"""Reads a server's URL and key, and keeps its password and key out of all that is printed."""

import contextlib
import re
from typing import Any

import httpx2
import pybase64

from vllm_logits.checks import OptionError

# This also finds a password in which a slash was not percent-encoded.
_LOGIN = re.compile(r"^(\w+://)?(?:[^/]*:.*|[^/]*)@", re.DOTALL)
_SHORTEST_SECRET = 8  # A shorter key, such as "none", may also be an ordinary word in a message.
# `withhold_login` keeps each URL with its login here, by its scheme and its host and port.
_withheld: dict[tuple[str, bytes], httpx2.URL] = {}


class Address:
    """Where requests go, and how they log in.

    Attributes:
        url: Ends in /v1/. It has no user or password, since httpx2 logs the URL of each request.
        headers: The Authorization header, if any. A login in the URL takes the place of the key.
    """

    def __init__(self, base_url: str, api_key: str | None) -> None:
        self.url, url, key = api_url(base_url), _parse(base_url), _read_key(api_key)
        login = url if url.userinfo else _withheld.get((url.scheme, url.netloc), url)
        token = pybase64.b64encode_as_string(f"{login.username}:{login.password}".encode())
        header = f"Basic {token}" if login.userinfo else f"Bearer {key}" if key else ""
        self.headers = {"Authorization": header} if header else {}
        secrets = header, token, key, login.password
        self._secrets = [each for each in secrets if len(each) >= _SHORTEST_SECRET]

    def __str__(self) -> str:
        return without_login(self.url)

    def redact(self, text: str) -> str:
        """Hides the key and the password in a server's message, which may quote our request."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def api_url(base_url: str) -> str:
    """Returns the URL under which the routes lie, without its user and password."""
    return str(_parse(base_url).copy_with(userinfo=b"")).rstrip("/").removesuffix("/v1") + "/v1/"


def without_login(url: str) -> str:
    """Returns a URL, even a malformed one, in a form that may be printed."""
    return _LOGIN.sub(r"\1", url)


def withhold_login(base_url: str) -> str:
    """Returns the URL without its login, which this process's clients of that server then add.

    This is for a URL that must pass through code that prints it, as lm-evaluation-harness does.
    """
    if not (url := _parse(base_url)).userinfo:
        return base_url
    _withheld[url.scheme, url.netloc] = url
    return str(url.copy_with(userinfo=b""))


def _parse(base_url: Any) -> httpx2.URL:
    """The error shows neither the URL nor httpx2's complaint, as both may hold the password."""
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(base_url.strip() if isinstance(base_url, str) else "")
        is_http = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 1 << 16
        if is_http and not (url.query or url.fragment):
            return url
    raise OptionError(
        "base_url",
        "must be a URL such as http://localhost:8000, with no query. In a password, write / as "
        "%2F, ? as %3F and # as %23.",
    )


def _read_key(api_key: Any) -> str:
    """A key that was read from a file ends in a line break, which is no part of it."""
    key = "" if api_key is None else api_key
    if not (isinstance(key, str) and (key := key.strip()).isascii() and key.isprintable()):
        raise OptionError(
            "api_key",
            "must be one line of printable ASCII text, since it goes into an HTTP header. Check "
            "that it holds the key and nothing else.",
        )
    return key
