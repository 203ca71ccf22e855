"""An OpenAI-compatible server: its official client, and its failures in words."""

from typing import Any


class ServerError(ValueError):
    """A request failed, after any retries. The message says why, and holds no key."""


class Endpoint:
    """The client backs off and retries. `section` names the settings that a failure points to."""

    def __init__(self, url: str, key: str | None, section: str, *, timeout: float, retries: int) -> None:
        import openai

        self.url, self.section, self._key = url, section, key
        # Given no key, the client would send this server the one that is meant for OpenAI.
        self.client = openai.OpenAI(base_url=url, api_key=key or "none", timeout=timeout, max_retries=retries)

    def problem(self, error: Any) -> str | None:
        """Why a request failed, or None if the server answered it in a way that we could not read."""
        import openai

        if isinstance(error, openai.APITimeoutError):
            return f"no reply within {self.section}.timeout"
        if isinstance(error, openai.APIConnectionError):
            return f"cannot connect to {self.url}"
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            # The server's own words are left out, since they may quote a part of the key.
            return f"HTTP {error.status_code}: access denied; check {self.section}.key_variable and its key"
        if isinstance(error, openai.APIStatusError):
            detail = str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body)
            detail = detail.replace(self._key, "[key]") if self._key else detail
            return f"HTTP {error.status_code}: {' '.join(detail.split())[:300]}"
        return None
