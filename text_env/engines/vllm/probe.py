"""Verifies that a server computes what the policy does, from its greedy continuation of a fixed prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from peft import PeftModel

from ...config.seeds import keyed_seed
from ...errors import TextEnvError
from ...models.policy import Context, Policy
from ..engine import SamplingParams
from .adapter_parts import AdapterPart, optional_parts
from .server import CompletionRequest, Server, Tokens

_PROMPT_TOKENS = 136  # This is more than a block of vLLM's prefix cache, so a stale block shows.
_ANSWER_TOKENS = 8
_EXACT_GAP, _EXACT_LIMIT = 1e-4, 1e-3
_ROUNDING_SHARE = 0.04
"""Half precision may move a log-probability by this share of its distance from a uniform distribution's."""


def probe_prompt(vocabulary: int, window: int, variant: int = 0) -> list[int]:
    """Return random tokens from the middle of the vocabulary, as its ends hold the control tokens."""
    length = max(min(_PROMPT_TOKENS, window - _ANSWER_TOKENS), 1)
    return [vocabulary // 4 + keyed_seed(variant, index) % max(vocabulary // 2, 1) for index in range(length)]


def ask(server: Server, model: str, prompt: list[int]) -> Tokens:
    return server.complete(CompletionRequest(model, prompt, _ANSWER_TOKENS, SamplingParams(temperature=0)))


def difference(first: Tokens, second: Tokens) -> float:
    """Return the mean difference of two answers, up to the token at which they part."""
    same = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a[0] != b[0]), len(first))
    return _gap([logprob for _, logprob in first[: same + 1]], [logprob for _, logprob in second[: same + 1]])


@dataclass(frozen=True)
class Verified:
    """A server's answer that matched the policy."""

    prompt: list[int]
    answer: Tokens
    own_logprobs: list[float]
    """The policy's log-probabilities for that answer, when the server first gave it."""
    first_gap: float
    """The difference at the first check, which shows how the server rounds."""
    limit: float

    @property
    def is_exact(self) -> bool:
        """Whether the server and the policy both compute in float32."""
        return self.first_gap < _EXACT_GAP


def verify(server: Server, model: str, policy: Policy, window: int, earlier: Verified | None) -> Verified:
    """Raise with the cause if the server's `model` is not `policy`. `earlier` is the last such check."""
    vocabulary = policy.model.get_input_embeddings().weight.shape[0]
    prompt = probe_prompt(vocabulary, window)
    answer = ask(server, model, prompt)
    own, gap = _compare(policy, prompt, answer)
    for part in optional_parts(policy.model):
        # Rounding could imitate this on one prompt, so a second one must agree.
        second = probe_prompt(vocabulary, window, 1)
        if _lacks(part, policy, prompt, answer) and _lacks(part, policy, second, ask(server, model, second)):
            raise TextEnvError(
                f"{server.name} ignores the adapter on {part.name}. Restart it with {part.flag}."
            )
    first_gap = earlier.first_gap if earlier else gap
    limit = _EXACT_LIMIT
    if first_gap >= _EXACT_GAP:
        limit += _ROUNDING_SHARE * (fmean(logprob for _, logprob in answer) + math.log(vocabulary))
    is_unchanged = earlier is not None and difference(answer, earlier.answer) < 1e-7
    # In half precision one update hides in the rounding. But an answer that never changes gives it away.
    is_stuck = earlier and is_unchanged and _gap(own, earlier.own_logprobs) > max(3 * first_gap, _EXACT_GAP)
    is_right = gap <= limit and not is_stuck
    is_ignored = not (earlier and is_right) and _ignores_adapter(server, policy, prompt, answer, own)
    if is_right and not is_ignored:
        baseline = earlier.own_logprobs if earlier and is_unchanged else own
        return Verified(prompt, answer, baseline, first_gap, limit)

    other_prompt = probe_prompt(vocabulary, window, keyed_seed(model, ascii(own)))
    _, gap_without_cache = _compare(policy, other_prompt, ask(server, model, other_prompt))
    if earlier and gap_without_cache < min(limit, gap / 4):
        cause = "has the new weights, but its prefix cache is stale"
    elif is_ignored:
        cause = "loaded the adapter, but the adapter does nothing. vLLM may have other names for its layers"
    elif earlier:
        cause = "did not take the new weights" if is_unchanged else "no longer matches the model in training"
    else:
        served = server.base_model()["root"]
        cause = f"has the wrong model. It serves {served}, and not the weights of {policy.base_name}"
    raise TextEnvError(f"{server.name} {cause}. Its log-probabilities differ by {gap:.3g} on average.")


def _ignores_adapter(
    server: Server, policy: Policy, prompt: list[int], answer: Tokens, own: list[float]
) -> bool:
    """Whether the server answers as without the adapter, although that changes more than rounding does."""
    if not isinstance(policy.model, PeftModel):
        return False
    if difference(answer, ask(server, server.base_model()["id"], prompt)) > _EXACT_GAP:
        return False
    with policy.model.disable_adapter():
        without_adapter, rounding = _compare(policy, prompt, answer)
    return _gap(own, without_adapter) > max(2 * rounding, _EXACT_GAP)


def _lacks(part: AdapterPart, policy: Policy, prompt: list[int], answer: Tokens) -> bool:
    """Whether the answer is far closer to the policy's without that part of its adapter than with it."""
    with part.switched_off():
        _, gap_without = _compare(policy, prompt, answer)
    return _compare(policy, prompt, answer)[1] > max(3 * gap_without, _EXACT_GAP)


def _compare(policy: Policy, prompt: list[int], answer: Tokens) -> tuple[list[float], float]:
    ids = prompt + [token for token, _ in answer]
    if not answer or max(ids) >= policy.model.get_input_embeddings().weight.shape[0]:
        return [], math.inf
    (outputs,) = policy.evaluate([Context(ids, list(range(len(prompt), len(ids))))], 1.0, len(ids))
    own = outputs.logprobs.tolist()
    return own, _gap(own, [logprob for _, logprob in answer])


def _gap(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean([abs(a - b) for a, b in zip(first, second, strict=False)] or [math.inf])
