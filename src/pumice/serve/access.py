"""Who may use the server."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pumice.core.errors import InputError
from pumice.serve.errors import ApiError, reported

_HOST = re.compile(r"(?:\[(?P<address>[^]]*)\]|(?P<name>[^:]*))(?::\d+)?")


def is_loopback(host: str) -> bool:
    """No name is looked up, since its owner could point it at this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Access:
    """The checks of a server that listens on `host`."""

    def __init__(self, host: str, api_key: str | None) -> None:
        self._is_local, self._key = is_loopback(host), api_key
        if api_key is None and not self._is_local:
            raise InputError(
                f"other machines may reach {host!r}, so listening there needs an API key: "
                "give one, or set PUMICE_API_KEY"
            )
        if api_key is not None and not re.fullmatch("[!-~]+", api_key):
            raise InputError("an API key must be one or more ASCII characters, with no spaces")

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self._refusal(Headers(scope=scope))
            await (reported(refusal).response() if refusal else app)(scope, receive, send)

        return guarded

    def _refusal(self, headers: Headers) -> ApiError | None:
        # This stops DNS rebinding. Elsewhere our names are unknown, and the key stops it.
        host = _HOST.fullmatch(headers.get("host", ""))
        if self._is_local and not (host and is_loopback(host["address"] or host["name"] or "")):
            message = "the Host header must be localhost or a loopback address"
            return ApiError(403, "invalid_host", message)
        if self._key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.strip().encode(), self._key.encode())
            if scheme.lower() != "bearer" or not matches:
                message = "the API key is missing or wrong: send `Authorization: Bearer KEY`"
                return ApiError(401, "invalid_api_key", message)
        return None
