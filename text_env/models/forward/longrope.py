"""Support for longrope, the position encoding of Phi models.

Once a context is longer than the model's original window, every one of its tokens gets other rotary
frequencies. transformers chooses them by the longest row of a pass. So short and long contexts must never
share a pass or a cache, and a context must be computed again when it becomes long.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .passes import Model


def longest_short_context(model: Model) -> int | None:
    """Return the length after which the frequencies change, or None if the model has no longrope."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else None


@contextmanager
def long_frequencies(model: Model) -> Iterator[None]:
    """Use the long frequencies even in a pass over only the first tokens of a long context."""
    limit = longest_short_context(model)

    def add_late_position(_module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        return (args[0], torch.nn.functional.pad(positions, (0, 1), value=limit)), {}

    with ExitStack() as hooks:
        for module in model.modules():
            if getattr(module, "rope_type", None) == "longrope":
                hooks.enter_context(module.register_forward_pre_hook(add_late_position, with_kwargs=True))
                hooks.enter_context(
                    module.register_forward_hook(lambda _, __, tables: tuple(t[:, :-1] for t in tables))
                )
        yield
