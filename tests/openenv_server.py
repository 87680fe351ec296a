"""Serves small environments with OpenEnv's own package. It runs in .venv-openenv, and prints its port."""

import socket

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Pour(Action):
    """Add water."""

    litres: int


class Level(Observation):
    level: int
    target: int


class Tank(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, target=10, **options):
        self.level, self.target = seed % 7, target
        return Level(level=self.level, target=target, metadata={"solution": target - self.level})

    def step(self, action, **options):
        if action.litres < 0:
            raise ValueError("Water cannot be taken out.")
        self.level += action.litres
        reward = 1 if self.level == self.target else -0.25
        return Level(level=self.level, target=self.target, reward=reward, done=self.level >= self.target)


class Choice(Action):
    number: int


class Offer(Observation):
    legal_actions: list[int]


class Shelf(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, **options):
        self.left = [3, 5, 8]
        return Offer(legal_actions=self.left)

    def step(self, action, **options):
        self.left.remove(action.number)
        return Offer(legal_actions=self.left, reward=1, done=not self.left)


class Shouting(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("shouting")

        @server.tool
        def shout(text: str) -> str:
            """Write in capitals."""
            if text == "quietly":
                raise ValueError("Too quiet.")
            return text.upper()

        super().__init__(server)

    def reset(self, seed=None, **options):
        return Observation(metadata={"task": "Shout."})

    def _step_impl(self, action, **options):
        raise NotImplementedError


class Booking(Action):
    """Book something."""

    tool_name: str


class Calendar(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, **options):
        return Observation()

    def step(self, action, **options):
        return Observation(reward=len(action.tool_name), done=True)


app = FastAPI()
app.mount("/calendar", create_fastapi_app(Calendar, Booking, Observation, max_concurrent_envs=4))
app.mount("/bare", create_fastapi_app(Shouting, Action, CallToolObservation, max_concurrent_envs=4))
app.mount("/tank", create_fastapi_app(Tank, Pour, Level, max_concurrent_envs=4))
app.mount("/shelf", create_fastapi_app(Shelf, Choice, Offer))
app.mount(
    "/shouting", create_fastapi_app(Shouting, CallToolAction, CallToolObservation, max_concurrent_envs=4)
)
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
