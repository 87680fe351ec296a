"""The HTTP client for one vLLM server."""

import json
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from ...config.secrets import without_secrets
from ...errors import TextEnvError
from ..engine import SamplingParams

Result = TypeVar("Result")
Tokens = list[tuple[int, float]]
"""Token ids with their log-probabilities."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Unavailable(Exception):
    """The server did not answer, or failed. A later attempt may succeed."""


class NotFound(TextEnvError):
    """The server has no such route or model."""


@dataclass(frozen=True)
class CompletionRequest:
    model: str
    prompt_ids: Sequence[int]
    max_tokens: int
    sampling: SamplingParams
    seed: int = 0
    eos_ids: frozenset[int] = frozenset()

    def body(self) -> dict[str, Any]:
        """Every sampling option is sent, so that no default of the model or the server can apply."""
        return {
            "model": self.model,
            "prompt": list(self.prompt_ids),
            "max_tokens": self.max_tokens,
            "temperature": self.sampling.temperature,
            "top_k": self.sampling.top_k,
            "top_p": self.sampling.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "seed": self.seed,
            "ignore_eos": True,
            "stop_token_ids": sorted(self.eos_ids),
            "logprobs": 0,
            "return_token_ids": True,
            "stream": True,
        }


class Server:
    """Any thread may use it. `timeout` is how many seconds the server may stay silent or away."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout = url, timeout
        self.name = f"The vLLM server at {without_secrets(url)}"
        self.gives_up = False
        """Once this is set, nothing is retried."""
        key = os.environ.get("VLLM_API_KEY")
        self._client = httpx.Client(
            base_url=url,
            timeout=timeout,
            limits=httpx.Limits(max_connections=None),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )

    def close(self) -> None:
        self.gives_up = True
        self._client.close()

    def get(self, route: str) -> Any:
        with self._request("GET", route) as response:
            return json.loads(response.read())

    def post(self, route: str, body: Any = None, timeout: float | None = None) -> str:
        with self._request("POST", route, json=body, timeout=timeout or self.timeout) as response:
            response.read()
            return response.text

    def resume(self) -> None:
        """End any pause. Only a server in development mode can be paused."""
        with suppress(NotFound):
            self.post("/resume")

    def has_route(self, route: str) -> bool:
        """Ask with a method that the route does not take, so that nothing happens."""
        try:
            with self._request("GET", route):
                return True
        except NotFound:
            return False
        except TextEnvError:
            return True

    def base_model(self) -> dict[str, Any]:
        """Return the server's entry for its model. Those of any adapters come after it."""
        match self.get("/v1/models"):
            case {"data": [{"id": _, "root": _, "max_model_len": int()} as card, *_]}:
                return dict(card)
        raise TextEnvError(f"{self.name} does not list its model as vLLM does, so it may be another program.")

    def stream(self, completion: CompletionRequest) -> Generator[Tokens, None, None]:
        """Yield the tokens as they are sampled. Closing the iterator makes the server stop."""
        with self._request("POST", "/v1/completions", json=completion.body()) as response:
            # The text of a chunk may contain Unicode line breaks, at which `iter_lines` would split it.
            rest = b""
            for received in response.iter_bytes():
                *lines, rest = (rest + received).split(b"\n")
                for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if data == b"[DONE]":
                        return
                    if tokens := self._tokens_in(json.loads(data)):
                        yield tokens
            raise Unavailable("its reply was cut off")

    def complete(self, completion: CompletionRequest) -> Tokens:
        return [token for chunk in self.stream(completion) for token in chunk]

    def patiently(self, attempt: Callable[[], Result]) -> Result:
        """Repeat `attempt` until the server has been unavailable for `timeout` seconds."""
        deadline, pause = None, _FIRST_PAUSE
        while True:
            try:
                return attempt()
            except Unavailable as error:
                deadline = deadline or time.monotonic() + self.timeout
                if time.monotonic() >= deadline or self.gives_up:
                    raise TextEnvError(
                        f"{self.name} has been unavailable for {self.timeout:g} seconds: {error}."
                    ) from None
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _tokens_in(self, chunk: dict[str, Any]) -> Tokens:
        if "error" in chunk:
            raise Unavailable(f"it reported {chunk['error']!s:.300}")
        choice: dict[str, Any] = next(iter(chunk["choices"]), {})
        if not (ids := choice.get("token_ids")):
            if choice.get("text") and "token_ids" not in choice:
                raise TextEnvError(f"{self.name} does not return token ids. It needs a later vLLM.")
            return []
        return list(zip(ids, choice["logprobs"]["token_logprobs"], strict=True))

    @contextmanager
    def _request(self, method: str, route: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._client.stream(method, route, **options) as response:
                if not response.is_success:
                    response.read()
                    self._raise_for(response, route)
                yield response
        except httpx.TransportError as error:
            raise Unavailable(str(error) or type(error).__name__) from None
        except (json.JSONDecodeError, KeyError) as error:
            raise TextEnvError(f"{self.name} did not answer {route} as vLLM does: {error!r}") from None

    def _raise_for(self, response: httpx.Response, route: str) -> None:
        status = response.status_code
        answer = f"answered {route} with status {status}: {response.text.strip():.400}"
        # vLLM reports weights that it cannot load as an internal error. Another attempt would not help.
        is_about_weights = status == 500 and route in ("/v1/load_lora_adapter", "/collective_rpc")
        if status == 429 or (status >= 500 and not is_about_weights):
            raise Unavailable(f"it {answer}")
        hint = " Put its key in the environment variable VLLM_API_KEY." * (status == 401)
        raise (NotFound if status == 404 else TextEnvError)(f"{self.name} {answer}{hint}")
