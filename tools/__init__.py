"""The tools and tasks that ship with text-env. They use its public API alone, as yours would."""

from .calculator.arithmetic import SimpleCalculatorTool
from .python.interpreter import PythonInterpreter
from .search.index import Search

__all__ = ["PythonInterpreter", "Search", "SimpleCalculatorTool"]
