"""The objects that a Python caller passes to `train`. Unlike settings, a run cannot store them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...config.groups import CUSTOM
from ...errors import TextEnvError
from ..callbacks.callback import Callback

if TYPE_CHECKING:
    from ...algorithms.algorithm import Algorithm


@dataclass(frozen=True)
class Supplied:
    model: Any = None
    tokenizer: Any = None
    peft_config: Any = None
    algorithm: "Algorithm | None" = None
    callbacks: Sequence[Callback] = ()

    @property
    def needs_copy(self) -> bool:
        """Whether the run must store its starting model, because no name or folder describes it."""
        return self.model is not None or self.tokenizer is not None

    def as_settings(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Check the objects, and return the settings that follow from them and from the `chosen` ones."""
        for callback in self.callbacks:
            _check_subclass(callback, Callback)
        settings: dict[str, Any] = {}
        if self.algorithm is not None:
            from ...algorithms.algorithm import Algorithm

            _check_subclass(self.algorithm, Algorithm)
            if type(self.algorithm).advantages is Algorithm.advantages:
                raise TextEnvError(
                    f"{type(self.algorithm).__name__} must define advantages(groups, kl_coef)."
                )
            settings["algorithm"] = CUSTOM + type(self.algorithm).__name__
        if self.model is not None or self.peft_config is not None:
            from ...models.loading.loaded import settings_of

            settings |= settings_of(self.model, self.peft_config, chosen)
        return settings


def _check_subclass(instance: Any, base: type) -> None:
    """Raise for a method that would never be called, or that could not be called as the base class's is."""
    if not isinstance(instance, base):
        hint = f" Add parentheses: {instance.__name__}()." if isinstance(instance, type) else ""
        raise TextEnvError(
            f"{instance!r:.80} must be an instance of a text_env.{base.__name__} subclass.{hint}"
        )
    hooks = [name for name in dir(base) if not name.startswith("_") and callable(getattr(base, name))]
    for name in dir(type(instance)):
        label = f"{type(instance).__name__}.{name}"
        if name.startswith("on_") and name not in hooks and callable(getattr(instance, name)):
            raise TextEnvError(f"{label} would never be called. The methods are: {', '.join(hooks)}.")
        if name in hooks:
            parameters = list(inspect.signature(getattr(base, name)).parameters)
            method = getattr(instance, name)
            if inspect.iscoroutinefunction(method):
                raise TextEnvError(f"{label} must not be async.")
            try:
                inspect.signature(method).bind(*parameters[1:])
            except TypeError:
                raise TextEnvError(
                    f"{label} must be a method that takes ({', '.join(parameters)})."
                ) from None
