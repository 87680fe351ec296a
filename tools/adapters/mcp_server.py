"""An MCP server's tools as tools."""

import asyncio
import atexit
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

from text_env import BadArguments, TextEnvError

from ..extras import require


def mcp_tools(
    command: Sequence[str],
    *,
    only: Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float = 60,
) -> dict[str, Callable[..., Any]]:
    """Start a server that speaks over stdio, and return its tools, for `Task(tools=...)`.

    All episodes share the one server, which runs until this process ends.

    Args:
        command: The program and its arguments. It runs in the folder of the file that calls this.
        only: The names of the tools to offer; by default all.
        env: Variables for the server, which otherwise gets only a few, such as PATH.
        timeout: Seconds that it may take to start.
    """
    if isinstance(command, str) or not command:
        raise TextEnvError('The MCP server\'s command must be a list, such as ["python", "server.py"].')
    mcp, words = require("mcp", "mcp"), list(map(str, command))
    beside = Path(sys._getframe(1).f_globals.get("__file__", "")).parent
    connection = _Connection(
        mcp.Client(mcp.StdioServerParameters(command=words[0], args=words[1:], env=env, cwd=beside))
    )
    try:
        listed = {own.name: own for own in connection.listed.result(timeout)}
    except Exception as error:
        connection.close()
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        cause = str(error) or f"no answer in {timeout:g} seconds"
        raise TextEnvError(f"The MCP server `{' '.join(words)}` did not start: {cause}") from None
    for name in set(only or ()) - listed.keys():
        connection.close()
        raise TextEnvError(f"The MCP server has no tool '{name}'. It has: {', '.join(listed)}.")
    return {name: connection.tool(listed[name]) for name in only or listed}


class _Connection:
    """A client must be opened and closed by one task, so that task lives on a thread of its own."""

    def __init__(self, client: Any) -> None:
        self.listed: Future[list[Any]] = Future()
        self._client, self._loop = client, asyncio.new_event_loop()
        self._task = self._loop.create_task(self._hold())
        self._thread = Thread(target=self._loop.run_until_complete, args=(self._task,), daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def tool(self, described: Any) -> Callable[..., Any]:
        schema, jsonschema = described.input_schema, require("jsonschema", "mcp")
        kind = jsonschema.validators.validator_for(schema)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise TextEnvError(
                f"The schema of the MCP tool {described.name} is invalid: {error.message}"
            ) from None
        validator = kind(schema, registry=require("referencing", "mcp").Registry())  # which fetches no $ref

        async def call(**arguments: Any) -> str:
            if fault := jsonschema.exceptions.best_match(validator.iter_errors(arguments)):
                raise BadArguments(": ".join([*map(str, fault.path), fault.message]))
            if self._task.done():
                raise TextEnvError("The MCP server has stopped.")
            sent = asyncio.run_coroutine_threadsafe(
                self._client.call_tool(described.name, arguments), self._loop
            )
            try:
                result = await asyncio.wrap_future(sent)
            except Exception as error:
                if getattr(error, "code", None) == require("mcp_types", "mcp").CONNECTION_CLOSED:
                    raise TextEnvError("The MCP server has stopped.") from None  # no mistake of the model's
                raise
            parts = [
                getattr(getattr(own, "resource", own), "text", f"({own.type} not shown)")
                for own in result.content
            ]
            text = "\n".join(parts) or (
                json.dumps(result.structured_content) if result.structured_content else ""
            )
            if result.is_error:
                raise RuntimeError(text)
            return text

        call.__doc__ = described.description
        call.input_schema = schema  # type: ignore[attr-defined]
        return call

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(10)

    async def _hold(self) -> None:
        try:
            async with self._client as client:
                tools, cursor = list[Any](), None
                while True:
                    page = await client.list_tools(cursor=cursor)
                    tools, cursor = tools + page.tools, page.next_cursor
                    if not cursor:
                        break
                self.listed.set_result(tools)
                await asyncio.Event().wait()
        except (Exception, asyncio.CancelledError) as error:
            if not self.listed.done():
                self.listed.set_exception(error)
