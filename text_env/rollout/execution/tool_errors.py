"""Reads from a tool's exception whether the model's arguments or the tool itself may have caused it."""

import dis
import re
import traceback
from concurrent.futures import BrokenExecutor
from typing import Literal

from ...config.secrets import without_secrets
from .workers.tracking import is_users_file

Cause = Literal["arguments", "code", "pool", "service", "setup", "unknown"]
"""A `service` cannot be reached or refuses the user. In `setup`, something that the tool needs is missing."""
_REJECTIONS = ValueError, SyntaxError, IndexError, ArithmeticError, AssertionError, RecursionError
_NO_SERVICE = re.compile(
    r"\b401\b.*unauthori[sz]ed|(?:error|code|status)\W{1,3}(?:401|50[23])\b|\b50[23] server error"
    r"|(?:invalid|incorrect|missing|no) api.?key|api.?key (?:is )?(?:invalid|missing|not |required)"
    r"|connection refused|(?-i:[A-Z]+_[A-Z_]+)\b.* not set",
    re.IGNORECASE,
)
_BAD_REQUEST = re.compile(r"not found|bad request|unprocessable", re.IGNORECASE)


class ToolError(Exception):
    """An exception from a tool. It holds only text, so that it can leave a worker process."""

    def __init__(self, message: str, cause: Cause = "unknown", may_be_a_rule: bool = False) -> None:
        """With `may_be_a_rule`, a simulation's state could explain the error, as a locked door would."""
        super().__init__(message)
        self.cause, self.may_be_a_rule = cause, may_be_a_rule

    @classmethod
    def of(cls, error: BaseException) -> "ToolError":
        if isinstance(error, ToolError):
            return error
        message = without_secrets(str(error)) or type(error).__name__
        frames = traceback.extract_tb(error.__traceback__)
        if not frames:
            return cls(message)
        if frames[-1].filename == "<string>":  # The tool runs the model's code.
            return cls(message, "arguments")
        if holder := _holder_of_none(error):
            return cls(message, "setup", may_be_a_rule=holder == "self")
        cause = _cause(error, frames[-1])
        return cls(message, cause, cause == "unknown" and _is_deliberate(frames[-1]))


def _cause(error: BaseException, frame: traceback.FrameSummary) -> Cause:
    text, is_deliberate = str(error), _is_deliberate(frame)
    if isinstance(error, BrokenExecutor) and frame.name == "submit":
        return "pool"
    is_offline = any(re.match(r"(API)?Connect(ion)?Error", kind.__name__) for kind in type(error).__mro__)
    if is_offline or _NO_SERVICE.search(text):
        return "service"
    if type(error) is NameError or isinstance(error, ImportError):
        return "code"
    is_variable = isinstance(error, KeyError) and frame.filename.endswith(("<frozen os>", "/os.py"))
    is_file = isinstance(error, OSError) and error.filename is not None
    if is_variable or is_file or re.match("no such (table|column)|unable to open database", text):
        return "setup"
    if isinstance(error, (*_REJECTIONS, StopIteration)) or "NoneType" in text or _BAD_REQUEST.search(text):
        return "arguments"  # They are not valid, or a look-up or a pattern has found nothing for them.
    if isinstance(error, AttributeError | NotImplementedError):
        return "setup"
    if is_deliberate and (is_users_file(frame.filename) or isinstance(error, LookupError | TypeError)):
        return "arguments"
    return "unknown"


def _is_deliberate(frame: traceback.FrameSummary) -> bool:
    return bool(re.search(r"(?:^|: )raise\b", frame.line or ""))


def _holder_of_none(error: BaseException) -> Literal["module", "self"] | None:
    """Say where the None came from in an error such as that of `client.get()`, unless the call made it."""
    entry = error.__traceback__
    if entry is None or not (isinstance(error, AttributeError) and str(error).startswith("'NoneType'")):
        return None
    while entry.tb_next:
        entry = entry.tb_next
    code = entry.tb_frame.f_code
    *earlier, last = [step for step in dis.get_instructions(code) if step.offset < entry.tb_lasti]
    if last.opname == "LOAD_GLOBAL" or (last.opname == "LOAD_DEREF" and last.argval in code.co_freevars):
        return "module"
    return "self" if last.opname == "LOAD_ATTR" and earlier[-1].argval == "self" else None
