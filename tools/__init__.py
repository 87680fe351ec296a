"""The tools and tasks that ship with text-env. Like your own tasks, they use only its public API."""

from .adapters.decisions import decision_task
from .adapters.games import pettingzoo_task
from .adapters.gym import gymnasium_task
from .adapters.mcp_server import mcp_tools
from .adapters.openenv import openenv_task
from .calculator.arithmetic import SimpleCalculatorTool
from .python.interpreter import PythonInterpreter
from .search.index import Search

__all__ = [
    "PythonInterpreter",
    "Search",
    "SimpleCalculatorTool",
    "decision_task",
    "gymnasium_task",
    "mcp_tools",
    "openenv_task",
    "pettingzoo_task",
]
