"""Counts, on a CPU, the kernels that a GPU launches for each layer in a decoding pass with LoRA.

An operation that is not a view counts as one kernel, and so does a norm. The paged attention counts as two.
A compiled function counts as many as torch.compile leaves after fusing for Triton.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from torch._inductor import config as inductor_config
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers import AutoConfig, AutoModelForCausalLM

from text_env.engines.engine import GenerationRequest
from text_env.engines.local import LocalEngine
from text_env.models.attention.selection import CacheAttention
from text_env.models.decoding import fixed_recurrence
from text_env.models.kernels import fused_layers, joined_layers
from text_env.models.policy import Policy

_SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
_NO_KERNEL = "_unsafe_view", "promote_types"
_COMPILED = "_normalised", "_rotated", "_gated", "_normalised_and_gated"
_COMPILED_STEPS = "_compiled_convolved", "_compiled_scanned"
# The second layer is the one that is counted.
_LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3": ("qwen3", {}),
    "Gated DeltaNet": ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}),
}


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels, self.is_on = Counter[str](), False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.__name__.partition(".")[0]
        if self.is_on and not operation.is_view and name not in _NO_KERNEL:
            self.kernels[name] += 1
        return operation(*args, **(kwargs or {}))

    def as_one(self, name: str, function: Callable[..., Any], kernels: int | None = None) -> Any:
        """Count a function as this many kernels, or else as those that it compiles to."""

        def call(*arguments: Any) -> Any:
            with _disable_current_modes():
                if self.is_on:
                    self.kernels[name] += kernels or _triton_kernels(function, arguments)
                result = getattr(function, "__wrapped__", function)(*arguments)
                return result.contiguous() if name == "attention" else result  # The paged kernel's result is.

        return call


class _Fused(BaseException):
    """Ends a compilation before it needs a GPU."""


def _triton_kernels(function: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
    def stop(nodes: list[Any]) -> None:
        raise _Fused(len(nodes))

    try:
        with inductor_config.patch(cpu_backend="triton", _post_fusion_custom_pass=stop, fx_graph_cache=False):
            function(*arguments)
    except _Fused as fused:
        return int(fused.args[0])
    raise AssertionError(f"{function.__name__} was not compiled.")


def kernels_per_layer(kind: str, compiles: bool) -> Counter[str]:
    family, options = _LAYERS[kind]
    config = AutoConfig.for_model(
        family, vocab_size=64, num_hidden_layers=2, eos_token_id=None, **_SHAPE, **options
    )
    base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    policy = Policy(get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")))
    engine, counter = LocalEngine(policy, compiles=compiles), _Counter()
    engine.run_ahead_steps, policy.fuses_norms = 8, True  # A GPU has these.
    replacements = [
        (CacheAttention, "__call__", "attention", 2),
        (torch.nn.functional, "rms_norm", "norm", 1),
        (joined_layers, "unrounded_product", "mm", 1),
        *((fused_layers, name, name.strip("_"), None) for name in _COMPILED),
        *((fixed_recurrence, name, name.removeprefix("_compiled_"), None) for name in _COMPILED_STEPS),
    ]
    torch.compiler.reset()
    with engine.session(), ExitStack() as stack:
        engine.add(GenerationRequest([1, 2, 3], 2))
        engine.step()
        for owner, attribute, name, kernels in replacements:
            counted = counter.as_one(name, getattr(owner, attribute), kernels)
            stack.enter_context(patch.object(owner, attribute, counted))
        layer = base.model.layers[1]
        layer.register_forward_pre_hook(lambda *_: setattr(counter, "is_on", True))
        layer.register_forward_hook(lambda *_: setattr(counter, "is_on", False))
        with counter:
            engine.step()
    return +counter.kernels


def main() -> None:
    for kind, compiles in product(_LAYERS, (False, True)):
        kernels = kernels_per_layer(kind, compiles)
        print(f"{kind}, torch_compile {compiles}: {kernels.total()} kernels, {dict(kernels)}")


if __name__ == "__main__":
    main()
