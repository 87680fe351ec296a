"""Packages that only some tools need."""

from importlib import import_module
from typing import Any

from text_env import TextEnvError


def require(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise TextEnvError(f"This tool needs {package}. Install it with: pip install {package}") from error
