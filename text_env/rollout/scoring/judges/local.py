"""A judge that runs in this process. It writes its reasons, and then we take its most likely valid scores."""

from collections.abc import Sequence
from itertools import islice

import torch

from ....config.groups import JudgeSettings, ModelSettings
from ....dialects.codec import Codec
from ....dialects.templates.template import Template
from ....engines.engine import GenerationRequest, SamplingParams
from ....engines.local import LocalEngine
from ....models import machine
from ....models.loading.source import ModelSource, eos_ids
from ....models.policy import Context, Policy
from .rubric import NoVerdict, Rubric, Verdict

_FORMAT = (
    "First give your reasons in a few sentences, and then a line of the form `criterion: mark` for each."
)
_PACK_TOKENS = 4096


class LocalScorer:
    def __init__(self, rubric: Rubric, judge: JudgeSettings, settings: ModelSettings) -> None:
        source = ModelSource.open(str(judge.model), settings.trust_remote_code)
        device = machine.set_up(settings.device, settings.num_threads).device
        with torch.random.fork_rng([]):  # Loading a judge must not change the run's random initial weights.
            model = source.load(settings.dtype, device, settings.load_in_4bit)
            self._policy = Policy(model, settings.fast_path).requires_grad_(False)
        self._rubric, self._codec = rubric, Codec(source.tokenizer)
        self._template = Template(source.tokenizer, {}) if source.tokenizer.chat_template else None
        self._eos_ids = eos_ids(model, source.tokenizer) | (
            self._template.end_ids if self._template else set()
        )
        self._engine, self._max_tokens = LocalEngine(self._policy, settings.cache_tokens), judge.max_tokens
        # The final newline ends the score. Without it, 1 would always be more likely than 10.
        self._score_lines = {
            name: [self._ids(f"\n{name}: {score}\n") for score in range(c.low, c.high + 1)]
            for name, c in rubric.criteria.items()
        }

    def __call__(self, records: Sequence[str]) -> list[Verdict | NoVerdict]:
        window = self._policy.window
        limit = window and window - max(len(line) for lines in self._score_lines.values() for line in lines)
        prompts = [self._prompt(record) for record in records]
        budgets = [
            self._max_tokens if limit is None else min(self._max_tokens, limit - len(p)) for p in prompts
        ]
        requests = [
            GenerationRequest(prompt, budget, SamplingParams(temperature=0), eos_ids=self._eos_ids)
            for prompt, budget in zip(prompts, budgets, strict=True)
            if budget > 0
        ]
        generations = iter(self._engine.generate(requests))
        return [
            self._verdict(
                prompt, [token for token in next(generations).token_ids if token not in self._eos_ids]
            )
            if budget > 0
            else NoVerdict(f"the episode's {len(prompt)} tokens do not fit its window of {window}")
            for prompt, budget in zip(prompts, budgets, strict=True)
        ]

    def _verdict(self, prompt: list[int], reasons: list[int]) -> Verdict:
        start = len(prompt) + len(reasons)
        lines = [line for candidates in self._score_lines.values() for line in candidates]
        contexts = [Context(prompt + reasons + line, list(range(start, start + len(line)))) for line in lines]
        line_logprobs: dict[int, float] = {}
        with torch.no_grad():
            for pack in self._policy.packs(contexts, start + _PACK_TOKENS):
                logprobs = self._policy([contexts[index] for index in pack], 1.0).logprobs
                parts = logprobs.split([len(lines[index]) for index in pack])
                line_logprobs |= {index: part.sum().item() for index, part in zip(pack, parts, strict=True)}
        in_order, scores = (line_logprobs[index] for index in range(len(lines))), {}
        for name, criterion in self._rubric.criteria.items():
            candidate_logprobs = list(islice(in_order, len(self._score_lines[name])))
            scores[name] = criterion.low + candidate_logprobs.index(max(candidate_logprobs))
        return Verdict(scores, self._codec.decode(reasons).strip())

    def _prompt(self, record: str) -> list[int]:
        if self._template is None:
            return self._codec.segment(
                "prompt", f"{self._rubric.instructions}\n\n", record, f"\n\n{_FORMAT}\n"
            ).token_ids
        content = f"{self._rubric.instructions}\n\n{self._codec.quote(record)}\n\n{_FORMAT}"
        return self._codec.quoted(
            "prompt", self._template.render([{"role": "user", "content": content}])
        ).token_ids

    def _ids(self, text: str) -> list[int]:
        return self._codec.segment("forced", data=text).token_ids
