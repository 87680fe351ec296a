"""Wraps the tools of a Model Context Protocol (MCP) server as text-env tools."""

import asyncio
import atexit
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

from text_env import BadArguments, TextEnvError

from ..extras import require
from .mcp_results import content_of, text_of
from .mcp_schemas import SchemaChecker


def mcp_tools(
    command: Sequence[str],
    *,
    only: Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float = 60,
    pictures: bool = True,
) -> dict[str, Callable[..., Any]]:
    """Start an MCP server that communicates over stdio, and return its tools for `Task(tools=...)`.

    All episodes share this server, which runs until the current process exits.

    Args:
        command: The program and its arguments. The program runs in the folder of the file that calls this
            function.
        only: The names of the tools to offer to the model. By default, all tools are offered.
        env: Environment variables for the server. Apart from these, it inherits only a few, such as PATH.
        timeout: How many seconds to wait for the server to start.
        pictures: Whether to show the images in results. Without it, the model reads a note in their place.
    """
    if isinstance(command, str) or not command:
        raise TextEnvError('The MCP server\'s command must be a list, such as ["python", "server.py"].')
    mcp, argv = require("mcp", "mcp"), list(map(str, command))
    caller_folder = Path(sys._getframe(1).f_globals.get("__file__", "")).parent
    server = mcp.StdioServerParameters(command=argv[0], args=argv[1:], env=env, cwd=caller_folder)
    # We validate the results ourselves, because the client rejects patterns that Python's `re` lacks.
    connection = _Connection(mcp.Client(server, validate_tool_results=False))
    try:
        specs = {spec.name: spec for spec in connection.tool_specs.result(timeout)}
    except Exception as error:
        connection.close()
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        cause = str(error) or f"no answer in {timeout:g} seconds"
        raise TextEnvError(f"The MCP server `{' '.join(argv)}` did not start: {cause}") from None
    for name in set(only or ()) - specs.keys():
        connection.close()
        raise TextEnvError(f"The MCP server has no tool '{name}'. Choose from: {', '.join(specs)}.")
    return {name: connection.tool(specs[name], pictures) for name in only or specs}


class _Connection:
    """Keeps an MCP client open on a background thread.

    The same asyncio task must open and close the client, so that task runs in a dedicated event loop.
    """

    def __init__(self, client: Any) -> None:
        self.tool_specs: Future[list[Any]] = Future()
        self._client, self._loop = client, asyncio.new_event_loop()
        self._task = self._loop.create_task(self._keep_open())
        self._thread = Thread(target=self._loop.run_until_complete, args=(self._task,), daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def tool(self, spec: Any, pictures: bool) -> Callable[..., Any]:
        """Return an async function that validates its arguments and then calls the server's tool `spec`."""
        inputs = SchemaChecker(spec.input_schema, spec.name)
        outputs = SchemaChecker(spec.output_schema or {}, spec.name)

        async def call(**arguments: Any) -> Any:
            if violation := inputs.violation(arguments):
                raise BadArguments(violation)
            if self._task.done():
                raise TextEnvError("The MCP server has stopped.")
            future = asyncio.run_coroutine_threadsafe(
                self._client.call_tool(spec.name, arguments), self._loop
            )
            try:
                result = await asyncio.wrap_future(future)
            except Exception as error:
                if getattr(error, "code", None) == require("mcp_types", "mcp").CONNECTION_CLOSED:
                    # This is not the model's mistake, so it stops the run instead of becoming a tool error.
                    raise TextEnvError("The MCP server has stopped.") from None
                raise
            if result.is_error:
                raise RuntimeError(text_of(result))
            if violation := outputs.violation(result.structured_content):
                raise RuntimeError(f"The result does not fit the tool's output schema: {violation}")
            return content_of(result) if pictures else text_of(result)

        call.__doc__ = spec.description
        call.input_schema = spec.input_schema  # type: ignore[attr-defined]
        return call

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(10)

    async def _keep_open(self) -> None:
        """Open the client, list the server's tools, and wait until `close` cancels this task."""
        try:
            async with self._client as client:
                tools, cursor = list[Any](), None
                while True:
                    page = await client.list_tools(cursor=cursor)
                    tools, cursor = tools + page.tools, page.next_cursor
                    if not cursor:
                        break
                self.tool_specs.set_result(tools)
                await asyncio.Event().wait()
        except (Exception, asyncio.CancelledError) as error:
            if not self.tool_specs.done():
                self.tool_specs.set_exception(error)
