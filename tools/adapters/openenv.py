"""Wraps an OpenEnv server as a task.

The adapter speaks OpenEnv's WebSocket protocol itself. The `openenv` package needs an older `mcp` than
`mcp_tools` does, so the two could not be installed together.
"""

import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any
from urllib.request import urlopen

from text_env import BadArguments, Call, Outcome, Simulation, Task, TextEnvError, WorstCase, tool

from ..extras import require
from .defaults import with_users

_CONNECT_SECONDS, _CAPACITY_SECONDS = 30, 3
_DEFAULTS = {"constrain": "required", "turn_gamma": 0.98}
_MAX_MESSAGE_BYTES = 100 * 2**20


def openenv_task(
    url: str,
    *,
    describe: Callable[[dict[str, Any]], str] | None = None,
    instructions: str | None = None,
    policies: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    worst_case: WorstCase | None = None,
    **options: Any,
) -> Task:
    """Create a task that steps an environment on a running OpenEnv server, with a session for each episode.

    The model gets one tool, `act`, whose arguments are the fields of the environment's action. If the
    environment offers MCP tools, the model gets those instead. Each step gives its reward.

    Args:
        url: The server's address, such as `http://localhost:8000`.
        describe: A function that converts an observation to text. The default writes its fields as JSON.
        instructions: The text that explains the rules and the goal to the model.
        policies: Scripted baselines.
        defaults: The task's default settings.
        worst_case: The environment's lowest rewards. By default, they are taken from the episodes.
        **options: Keyword arguments for the environment's `reset`, which also gets the problem's `seed`.
    """
    if not re.match(r"https?://", url):
        raise TextEnvError("An OpenEnv server's address must have the form http://localhost:8000.")
    url, to_text = url.rstrip("/"), describe or _as_text

    class Environment(Simulation):
        session: _Session | None = None
        observation: Mapping[str, Any]

        def start(self, seed: int) -> str:
            self.session, result = _open_session(url, "reset", options | {"seed": seed})
            self.observation = result["observation"]
            return to_text(self.observation) or "Begin."

        @classmethod
        def worst_case(cls) -> WorstCase | None:
            return worst_case

        def close(self) -> None:
            if self.session is not None:
                self.session.close()

    def step_tool(name: str, description: str, schema: Any, to_action: Callable[[Any], Any]) -> Any:
        def step(self: Environment, /, **arguments: Any) -> Outcome:
            assert self.session is not None
            result = self.session.ask("step", to_action(arguments))
            self.observation = observation = result["observation"]
            is_done = bool(result.get("done"))
            reward = result.get("reward")
            text = to_text(observation)
            if "tool_name" in observation and observation.get("error") and not (is_done or reward):
                raise BadArguments(text.removeprefix("Tool error: "))  # It must not count as a turn played.
            return Outcome(text, is_done, reward)

        step.__name__, step.__doc__, vars(step)["input_schema"] = name, description, schema
        return tool(step)

    schema, observed = _schemas(url)
    if listed := _mcp_tools(url, schema):
        tools = {
            t["name"]: step_tool(t["name"], t["description"], t["input_schema"], _calling(t["name"]))
            for t in listed
        }
    else:
        tools = {"act": step_tool("act", schema.pop("description", "Take one step."), schema, dict)}
        if observed & {"legal_actions", "action_mask"} and (key := _sole_integer(schema)) is not None:
            tools["legal_calls"] = lambda self: _listed_actions(key, self.observation)
    return Task(
        simulation=type("OpenEnv", (Environment,), tools),
        instructions=instructions
        or "Act in the environment, step by step, to earn as much reward as you can.",
        policies=policies,
        defaults=with_users(_DEFAULTS, defaults),
    )


class _Full(TextEnvError):
    """The server has no room for another session."""


class _Session:
    def __init__(self, url: str) -> None:
        self._url = url
        self._errors = (OSError, require("websockets.exceptions", "websockets").WebSocketException)
        connect = require("websockets.sync.client", "websockets").connect
        try:
            # A step may keep the server too busy to answer a ping. Tools have their own time limit.
            limits = {"open_timeout": _CONNECT_SECONDS, "max_size": _MAX_MESSAGE_BYTES, "ping_interval": None}
            self._socket = connect(f"ws{url.removeprefix('http')}/ws", **limits).__enter__()
        except self._errors as error:
            raise TextEnvError(f"Cannot open a session on the OpenEnv server {url}: {error}") from None

    def ask(self, kind: str, data: Mapping[str, Any]) -> Any:
        try:
            with suppress(*self._errors):  # A full server says so, and closes the connection at once.
                self._socket.send(json.dumps({"type": kind, "data": data}))
            response = json.loads(self._socket.recv())
        except self._errors as error:
            raise TextEnvError(f"The OpenEnv server {self._url} ended a session: {error}") from None
        data = response["data"]
        if response["type"] != "error":
            return data
        if data.get("code") == "CAPACITY_REACHED":
            raise _Full(
                f"The OpenEnv server {self._url} allows only {data.get('max_sessions')} sessions at once. "
                "Lower --rollout_batch_size to that, or raise the server's max_concurrent_envs."
            )
        if kind == "step" and data.get("errors"):
            raise BadArguments(
                "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in data["errors"])
            )
        raise RuntimeError(data.get("message"))

    def close(self) -> None:
        self._socket.close()


def _open_session(url: str, kind: str, data: Mapping[str, Any]) -> tuple[_Session, Any]:
    """Return a new session and its first result. The server may need a moment to free an earlier one."""
    deadline = time.monotonic() + _CAPACITY_SECONDS
    while True:
        session = _Session(url)
        try:
            return session, session.ask(kind, data)
        except BaseException as error:
            session.close()
            if not isinstance(error, _Full) or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def _schemas(url: str) -> tuple[dict[str, Any], set[str]]:
    """Return the schema of an action, and the names of an observation's fields."""
    try:
        with closing(urlopen(f"{url}/schema", timeout=_CONNECT_SECONDS)) as response:
            schemas = json.load(response)
        schema, observed = schemas["action"], set(schemas.get("observation", {}).get("properties", ()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise TextEnvError(f"{url} did not answer as an OpenEnv server: {error}") from None
    fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    return schema | {"properties": fields}, observed


def _mcp_tools(url: str, schema: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the environment's MCP tools. It has none if its action is a class of its own.

    The server accepts MCP's actions only if the action class is one of them, or the base class, which has no
    field. An action of another class may have a `tool_name` too, but lacks their `type`.
    """
    fields = schema["properties"]
    kind = fields.get("type", {})
    names = [kind.get("const"), kind.get("default"), *kind.get("enum", ())]
    if fields and not any(name in ("call_tool", "list_tools") for name in names):
        return []
    try:
        session, listing = _open_session(url, "step", {"type": "list_tools"})
    except (BadArguments, RuntimeError) as error:
        if fields:
            raise TextEnvError(f"The OpenEnv server {url} did not list its tools: {error}") from None
        return []
    session.close()
    return list(listing["observation"].get("tools") or [])


def _sole_integer(schema: Mapping[str, Any]) -> str | None:
    """Return the only required field of an action, if that is an integer."""
    required = schema.get("required", [])
    is_integer = len(required) == 1 and schema["properties"].get(required[0], {}).get("type") == "integer"
    return required[0] if is_integer else None


def _listed_actions(key: str, observation: Mapping[str, Any]) -> list[Call] | None:
    """Return the calls that an observation's `legal_actions` or `action_mask` allow."""
    masked = [action for action, is_legal in enumerate(observation.get("action_mask") or ()) if is_legal]
    return [Call("act", {key: action}) for action in observation.get("legal_actions") or masked] or None


def _calling(name: str) -> Callable[[Any], Any]:
    return lambda arguments: {"type": "call_tool", "tool_name": name, "arguments": arguments}


def _as_text(observation: dict[str, Any]) -> str:
    """Show an MCP tool's result or error, a single text as it is, and anything else as JSON."""
    match observation:
        case {"tool_name": _, "error": {"message": str(message)}}:
            return f"Tool error: {message}"
        case {"tool_name": _, "result": {"content": list(parts)}}:
            return "\n".join(part.get("text", f"({part.get('type')} not shown)") for part in parts)
    # `metadata` may hold what the model must not see, so it is shown only if there is nothing else.
    fields = {k: v for k, v in observation.items() if k != "metadata"} or observation.get("metadata") or {}
    if len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
        return only
    return json.dumps(fields, ensure_ascii=False) if fields else ""
