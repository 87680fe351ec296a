"""The client for models that are served through an OpenAI-compatible API."""

import json
import math
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from threading import BoundedSemaphore
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from ..config.groups import RequestSettings
from ..config.requests import chosen_for
from ..errors import TextEnvError, warn
from .pictures import with_picture_parts
from .replies import MalformedCall, NoReply, Refused, Reply, ResponseBody, TimedOut, TooLong, unparsed_reply
from .request_fields import OutgoingRequest, RejectedFields, sampling_hint

if TYPE_CHECKING:
    from httpx2 import Response
    from openai import RetryEvent

_LONG_WAIT_SECONDS = 2
_QUIET_SECONDS = 30  # A wait is not announced if it ends this soon after one that was.
_MODEL_NAME_HINT = "Name the model, as with --endpoint_model."
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum model length|prompt is too long|request too large",
    re.IGNORECASE,
)


class _ModelEntry(BaseModel):
    id: str


class _ModelList(BaseModel):
    data: list[_ModelEntry]


class Endpoint:
    """A served model. The server is first contacted by `chat` or `model`, which are both thread-safe.

    Args:
        url: The base URL of the API, such as `http://localhost:8000/v1`.
        model: The model's name on the server. If it is None, the server must list exactly one model.
        key_variable: The environment variable that holds the API key. If it is None, no key is read or sent.
        timeout: The number of seconds that the server may stay silent.
        retries: The number of retries, with back-off, after a time-out, a lost connection, a 429 or a
            server error.
        concurrency: The maximum number of requests in progress at once.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        key_variable: str | None = None,
        timeout: float = 120,
        retries: int = 3,
        concurrency: int = 8,
    ) -> None:
        try:
            import openai
        except ModuleNotFoundError:
            raise TextEnvError("An endpoint needs openai. Install it with: pip install openai") from None
        chosen = {"timeout": timeout, "retries": retries, "concurrency": concurrency} | chosen_for(url)
        timeout, retries, concurrency = chosen["timeout"], int(chosen["retries"]), int(chosen["concurrency"])
        self.url, self._model, self.concurrency = _checked_url(url), model, concurrency
        self._key = _read_key(key_variable)
        # The openai package would fill these headers from its environment variables, whose values are meant
        # for another server.
        custom_headers = (
            line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
        )
        omitted_headers = ["OpenAI-Organization", "OpenAI-Project", *filter(None, custom_headers)]
        self._headers: dict[str, Any] = dict.fromkeys(omitted_headers, openai.omit)
        self._headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.omit
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",
            timeout=timeout,
            max_retries=retries,
            on_retry=self._announce_wait,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"response": [_forbid_retry_of_malformed_call]}
            ),
        )
        self._slots = BoundedSemaphore(concurrency)
        self._rejected_fields = RejectedFields()
        self._quiet_until = -math.inf
        self._has_answered = False

    @property
    def model(self) -> str:
        import openai

        if self._model is None:
            try:
                listing = self._client.models.with_raw_response.list(extra_headers=self._headers).text
                names = [entry.id for entry in _ModelList.model_validate_json(self._redact(listing)).data]
            except (openai.APIError, ValidationError) as error:
                cause = " ".join(self._redact(str(error)).split())
                raise TextEnvError(
                    f"{self.url} did not list its models: {cause:.200} {_MODEL_NAME_HINT}"
                ) from None
            if len(names) != 1:
                raise TextEnvError(
                    f"{self.url} serves {len(names)} models: {', '.join(names):.400}. {_MODEL_NAME_HINT}"
                )
            self._model = names[0]
        return self._model

    def chat(
        self, messages: Sequence[Mapping[str, Any]], *, _optional: Collection[str] = (), **options: Any
    ) -> Reply:
        """Request one completion. `options` are extra fields of the request, and None values are left out.

        `_optional` names the options that may also be left out if the server rejects them.

        Raises:
            TextEnvError: There is no usable reply.
        """
        # A lone surrogate, which a tool's result may hold, cannot be sent as UTF-8.
        copied = json.loads(
            json.dumps(with_picture_parts(messages), ensure_ascii=False).encode(errors="replace")
        )
        options = {name: value for name, value in options.items() if value is not None}
        with self._slots:
            body = self._redact(self._post(OutgoingRequest(copied, options, _optional)))
        try:
            choice = ResponseBody.model_validate(json.loads(body)).choices[0]
        except (ValidationError, ValueError, RecursionError):
            raise NoReply(f"{self.url} sent no chat completion, but: {body!r:.200}") from None
        if choice.finish_reason in ("error", "abort"):
            raise NoReply(f"{self.url} gave up on a reply, with the reason '{choice.finish_reason}'.")
        self._has_answered = True
        return choice.reply()

    def _post(self, request: OutgoingRequest) -> str:
        import openai

        while True:
            self._rejected_fields.remove_from(request)
            messages: Any = request.messages
            try:
                return self._client.chat.completions.with_raw_response.create(
                    model=self.model,
                    messages=messages,
                    extra_body=request.options,
                    extra_headers=self._headers,
                ).text
            except openai.APITimeoutError:
                raise TimedOut(f"{self.url} did not answer in time, and retries did not help.") from None
            except openai.APIConnectionError as error:
                error_class = NoReply if self._has_answered else TextEnvError
                raise error_class(f"Cannot reach {self.url}: {self._redact(str(error.__cause__))}") from None
            except openai.APIStatusError as error:
                response = error.response
            self._adapt_or_raise(request, response)

    def _adapt_or_raise(self, request: OutgoingRequest, response: "Response") -> None:
        """Handle an error response. Return only if a changed `request` may succeed."""
        status, body = response.status_code, self._redact(response.text)
        error_text = " ".join(body.split())
        message = f"{self.url} answered {status}: {error_text:.400}"
        if reply := unparsed_reply(status, body):
            self._has_answered = True
            raise MalformedCall(message, reply)
        # vLLM adds the token limit to the prompt's length. A shorter reply may still fit.
        if _TOO_LONG.search(error_text) and request.omit_token_limit():
            return
        if status == 413 or (status in (400, 422, 429, 500) and _TOO_LONG.search(error_text)):
            raise TooLong(message)
        if status in (400, 422):
            if self._rejected_fields.learn(request, error_text, message):
                return
            message += sampling_hint(request.options, error_text)
            raise (Refused if self._has_answered else TextEnvError)(message)
        if status in (408, 409, 429) or status >= 500:
            wait = response.headers.get("retry-after")
            raise NoReply(message + (f" (Retry-After: {self._redact(wait):.40})" if wait else ""))
        hints = {
            401: "the environment variable that you named for the API key",
            404: "the model's name, and that the URL ends in /v1",
        }
        raise TextEnvError(message + (f" Check {hints[status]}." if status in hints else ""))

    def _announce_wait(self, retry: "RetryEvent") -> None:
        """Say why nothing happens while the client obeys a long `Retry-After`."""
        seconds = retry.server_delay or 0
        if seconds >= _LONG_WAIT_SECONDS and (end := time.monotonic() + seconds) > self._quiet_until:
            self._quiet_until = end + _QUIET_SECONDS
            warn(
                f"{self.url} answered {retry.status_code} and asked for a pause. Waiting {seconds:.0f} "
                "seconds before the next attempt. If this keeps happening, lower --endpoint_concurrency."
            )

    def _redact(self, text: str) -> str:
        """Replace the API key in `text`, because servers may quote a key that they reject.

        A key as short as `EMPTY` is left alone: it is no secret, and may be an ordinary word.
        """
        if len(self._key) < 8:
            return text
        patterns = (rf"(?:\\?{re.escape(char)}|(?i:\\u{ord(char):04x}))" for char in self._key)
        return re.sub("".join(patterns), "[key]", text)


def endpoint_for(
    settings: RequestSettings, url: str, model: str | None, key_variable: str | None
) -> Endpoint:
    return Endpoint(url, model, key_variable=key_variable, **settings.model_dump())


def _forbid_retry_of_malformed_call(response: "Response") -> None:
    """A retry would give the model another attempt at its turn, and hide the mistake from its score."""
    if response.status_code == 500:
        response.read()
        if unparsed_reply(response.status_code, response.text):
            response.headers["x-should-retry"] = "false"  # The openai package obeys this header.


def _checked_url(url: str) -> str:
    """Return `url` if it is valid. The error messages do not repeat it, because it may hold a secret."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise TextEnvError("An endpoint must be an address of the form http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query:
        raise TextEnvError(
            "An endpoint's address is stored with the run, so it may hold no password and no query. "
            "Put the key in an environment variable, and pass that variable's name."
        )
    return url


def _read_key(variable: str | None) -> str:
    """Return the API key. The name of an unset variable is never shown, because it may be the key itself."""
    if variable is None:
        return ""
    if not (key := os.environ.get(variable, "").strip()):
        raise TextEnvError(
            "The environment variable named for the endpoint's key is not set. Give its name, not its value."
        )
    if not re.fullmatch(r"[!#-\[\]-~]+", key):
        raise TextEnvError(
            f"The key in {variable} contains a space, a quote or another invalid character. "
            "Set the variable to the key alone."
        )
    return key
