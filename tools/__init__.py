"""The tools and tasks that ship with text-env. They use its public API alone, as yours would."""

from .calculator.arithmetic import SimpleCalculatorTool

__all__ = ["SimpleCalculatorTool"]
