"""Compares the device's kernels with a plain forward pass on the CPU, for tiny models of several families.

The large models are all Llamas. These have what a Llama lacks: sliding windows, soft caps, sinks, experts,
recurrent layers and heads of unusual sizes. Their weights are large enough that one wrong key changes the
result.
"""

import copy
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from text_env.engines.engine import GenerationRequest
from text_env.engines.local import LocalEngine
from text_env.models.policy import Context, Policy

from .results import Result

_VOCABULARY = 64
_COMMON = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "initializer_range": 0.15,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
# Every token uses every expert, because rounding would otherwise change which ones it uses.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    "gpt2": {},
    "qwen3": _WINDOW | {"use_sliding_window": True, "head_dim": 128},
    "gemma2": _WINDOW | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 24},
    "gemma3_text": _WINDOW | {"head_dim": 256},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gpt_oss": _WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    | {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "head_dim": 8}
    | {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 8},
    "deepseek_v3": {"num_key_value_heads": 6, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16}
    | {"qk_rope_head_dim": 24, "qk_nope_head_dim": 8, "first_k_dense_replace": 2},
}
_FLOAT32_LIMIT = 1e-3
_BFLOAT16_FACTOR = 3  # In bfloat16, an error may be this many times that of the model's own forward pass.


def run_check(device: str, families: Sequence[str] = tuple(FAMILIES)) -> Result:
    result = Result()
    for family in families:
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **copy.deepcopy(_COMMON | FAMILIES[family]))
        exact = AutoModelForCausalLM.from_config(config).eval().bfloat16().float()
        models = {
            name: copy.deepcopy(exact).to(device, getattr(torch, name)) for name in ("float32", "bfloat16")
        }
        exact.set_attn_implementation("eager")  # SDPA ignores a soft cap.
        for dtype, model in models.items():
            policy = Policy(model)
            result.require(policy.fast, f"{family} took the padded path, because {policy.why_padded}.")
            error, limit = _error_and_limit(policy, exact)
            result.require_at_most(f"error of {family} in {dtype}", error, limit)
    return result


def _error_and_limit(policy: Policy, exact: Any) -> tuple[float, float]:
    """Return the largest relative error of the sampled and the trained log-probabilities and the gradient."""
    contexts, sampled = _play(policy)
    expected = _with_gradient(_plain_logprobs(exact, contexts), exact)

    def error(*actual: Tensor) -> float:
        pairs = zip(actual, expected, strict=False)
        return float(torch.stack([(ours - right).norm() / right.norm() for ours, right in pairs]).max())

    limit, model = _FLOAT32_LIMIT, policy.model
    if model.dtype == torch.bfloat16:
        limit = _BFLOAT16_FACTOR * error(*_with_gradient(_plain_logprobs(model, contexts), model))
    return max(error(*_with_gradient(policy(contexts, 1).logprobs, model)), error(sampled)), limit


def _play(policy: Policy) -> tuple[list[Context], Tensor]:
    """Sample turns of unequal length. Episodes end one by one, so the cache both grows and evicts."""
    draw, engine = random.Random(0), LocalEngine(policy)

    def text(length: int) -> list[int]:
        return draw.choices(range(_VOCABULARY), k=length)

    prompt = text(20)
    contexts = [Context(prompt + text(length), []) for length in (0, 0, 3, 40, 600)]
    logprobs: list[list[float]] = [[] for _ in contexts]
    with engine.session():
        for playing in 5, 4, 2:
            requests = [
                GenerationRequest(context.token_ids[:], 10 + 3 * row, seed=(row,))
                for row, context in enumerate(contexts[:playing])
            ]
            for row, generation in enumerate(engine.generate(requests)):
                context = contexts[row]
                context.actions.extend(range(len(context.token_ids), len(generation.context)))
                context.token_ids.extend(generation.token_ids + text(7))
                logprobs[row] += generation.logprobs
    return contexts, torch.tensor([logprob for row in logprobs for logprob in row])


def _plain_logprobs(model: Any, contexts: Sequence[Context]) -> Tensor:
    rows = []
    for context in contexts:
        ids = torch.tensor(context.token_ids, device=model.device)
        logprobs = model(ids[None], use_cache=False).logits[0].float().log_softmax(-1)
        rows.append(logprobs[[action - 1 for action in context.actions], ids[context.actions]])
    return torch.cat(rows)


def _with_gradient(logprobs: Tensor, model: Any) -> tuple[Tensor, Tensor]:
    loss = logprobs @ torch.linspace(-1, 2, len(logprobs), device=logprobs.device)
    parts = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)
    return logprobs.detach().cpu(), torch.cat([part.flatten() for part in parts]).float().cpu()
