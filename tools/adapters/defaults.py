"""The default settings of an adapter's task."""

from collections.abc import Mapping
from typing import Any


def with_users(own: Mapping[str, Any], users: Mapping[str, Any] | None) -> dict[str, Any]:
    """Let the user's defaults win. If they discount by token, the adapter's credit by turn gives way."""
    by_token = (users or {}).keys() & {"gamma", "lam"}
    return {key: value for key, value in own.items() if not (by_token and key.startswith("turn_"))} | dict(
        users or {}
    )
