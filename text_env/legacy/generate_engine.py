"""An engine on top of `model.generate`, for seq2seq models and for options that the local engine lacks."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from ..engines.engine import Engine, Generation, GenerationRequest
from ..models.forward import passes
from ..models.policy import Policy

_BATCH_SIZE = 16


class GenerateEngine(Engine):
    """Passes `options` to `model.generate`, and uses `decode` to find stop strings.

    It returns no log-probabilities or values, forces no tokens, and samples with torch's global generator
    in place of a request's seed.
    """

    def __init__(
        self, policy: Policy, options: Mapping[str, Any], decode: Callable[[Sequence[int]], str]
    ) -> None:
        self.policy = policy
        self.context_window = policy.window
        self._options, self._decode = dict(options), decode
        self._waiting: list[GenerationRequest] = []

    def set_weights(self, policy: Policy) -> None:
        self.policy = policy

    def add(self, request: GenerationRequest) -> None:
        self._waiting.append(request)

    def step(self, keep_cached: Sequence[list[int]] = ()) -> list[Generation]:
        """Run every queued request to completion."""
        self.policy.eval()
        requests, self._waiting = self._waiting, []
        # `generate` keeps extending finished rows, which could overflow the context window in a mixed batch.
        compatible = defaultdict(list)
        for request in sorted(requests, key=lambda request: request.max_new_tokens):
            stop_strings = tuple(request.stop.stop_strings if request.stop else ())
            key = request.max_new_tokens, request.sampling, request.eos_ids, stop_strings
            compatible[key].append(request)
        return [
            generation
            for batch in compatible.values()
            for start in range(0, len(batch), _BATCH_SIZE)
            for generation in self._generate(batch[start : start + _BATCH_SIZE])
        ]

    def _generate(self, requests: list[GenerationRequest]) -> list[Generation]:
        model, options, first = self.policy.model, dict(self._options), requests[0]
        options["do_sample"] = first.sampling.temperature > 0
        if options["do_sample"]:
            options |= vars(first.sampling)
        seq2seq = model.config.is_encoder_decoder
        prompts = [request.prompt_ids for request in requests]
        ids, mask = passes.padded(prompts, "right" if seq2seq else "left", model.device)
        prompt_length = 1 if seq2seq else ids.shape[1]  # A seq2seq output begins with the start token.
        extra_stops = options.pop("stop_strings", None) or []
        stops = [*([extra_stops] if isinstance(extra_stops, str) else extra_stops)]
        stops += first.stop.stop_strings if first.stop else ()

        def is_finished(tokens: list[int]) -> bool:
            return tokens[-1] in first.eos_ids or just_stopped(tokens, stops, self._decode)

        user_criteria = StoppingCriteriaList(options.pop("stopping_criteria", None) or [])
        criteria = _CombinedCriteria(prompt_length, is_finished, user_criteria)
        sequences = model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=first.max_new_tokens,
            stopping_criteria=StoppingCriteriaList([criteria]),
            **options,
        )
        generations = []
        for row, tokens in enumerate(sequences[:, prompt_length:].tolist()):
            # Whatever follows the end of a row is padding.
            tokens = tokens[: criteria.user_stops.get(row)]
            ends = (length for length in range(1, len(tokens)) if is_finished(tokens[:length]))
            generations.append(Generation(requests[row], tokens[: next(ends, None)]))
        return generations


class _CombinedCriteria(StoppingCriteria):
    """Stops a row when `is_finished` or the user's criteria say so.

    It records the length at which the user's criteria stopped each row, because the output does not show it.
    """

    def __init__(
        self,
        prompt_length: int,
        is_finished: Callable[[list[int]], bool],
        user_criteria: StoppingCriteriaList,
    ) -> None:
        self.user_stops: dict[int, int] = {}
        self._prompt_length = prompt_length
        self._is_finished = is_finished
        self._user_criteria = user_criteria

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        stopped: Tensor = self._user_criteria(input_ids, scores, **kwargs)
        for row in stopped.nonzero()[:, 0].tolist():
            self.user_stops.setdefault(row, input_ids.shape[1] - self._prompt_length)
        finished = [self._is_finished(tokens) for tokens in input_ids[:, self._prompt_length :].tolist()]
        return stopped | torch.tensor(finished, device=stopped.device)


def just_stopped(ids: Sequence[int], stops: Sequence[str], decode: Callable[[Sequence[int]], str]) -> bool:
    """Return whether the last token completes a stop string. Call it after every token.

    It matches on text, because a stop string can be split into tokens in many ways. A token that continues
    past the end of the stop string is kept whole, since the model sampled it.
    """
    # Each token has at least one byte. One more is decoded, because some tokenizers drop a leading space.
    tail_tokens = max((len(stop.encode()) for stop in stops), default=0) + 1
    tail = decode(ids[-tail_tokens:])
    return any(stop in tail for stop in stops)
