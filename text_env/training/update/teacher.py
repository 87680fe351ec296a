"""The teacher of on-policy distillation. It reads each step's episodes once, and the update imitates it.

Only its hidden states are kept, because its distributions over the vocabulary would be far larger.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...algorithms.actions import contexts_of, read_column, write_column
from ...algorithms.distillation import reverse_kl
from ...config.settings import TrainSettings
from ...errors import TextEnvError
from ...models.distributed.processes import Processes
from ...models.forward.allowed import Allowed, needed_columns, restricted
from ...models.loading.source import ModelSource
from ...models.pictures.tower import tower_of
from ...models.policy import Policy, window_of
from ...records.episode import Episode
from ...records.picture import pictures_in
from ...runs.base_model import base_of
from ...runs.folder import model_in
from ...runs.trained import config_of, precision_of


class Teacher:
    def __init__(self, policy: Policy, coef: float, temperature: float, pack_tokens: int) -> None:
        self.coef, self._policy = coef, policy.requires_grad_(False)
        self._temperature, self._pack_tokens = temperature, pack_tokens

    @classmethod
    def load(cls, source: ModelSource, settings: TrainSettings, device: torch.device) -> Self:
        precision = settings.replace(use_peft=True, fsdp=False, **precision_of(source.name)).model
        with torch.random.fork_rng([]):
            policy = Policy(
                source.load(precision.dtype, device, precision.load_in_4bit), settings.model.fast_path
            )
        return cls(policy, settings.teacher.coef, settings.sampling.temperature, settings.steps.pack_tokens)

    def read(self, episodes: Sequence[Episode], processes: Processes) -> dict[int, Tensor]:
        """Return the hidden state before each action, by the id of its episode.

        How much likelier the student found each token is stored in the episodes, for the viewers.
        """
        policy, contexts = self._policy, list(map(contexts_of, episodes))
        self._check_pictures(episodes)
        share = processes.share([context for own in contexts for context in own])

        @torch.no_grad()
        def work() -> Iterator[tuple[Tensor, Tensor]]:
            for context, hidden_TD in zip(
                share, policy.states_by_context(share, self._pack_tokens), strict=True
            ):
                yield hidden_TD.cpu(), policy.outputs(hidden_TD, [context], self._temperature).logprobs.cpu()

        gathered, states = iter(processes.gather(work)), {}
        for episode, own in zip(episodes, contexts, strict=True):
            states[id(episode)], logprobs_T = map(torch.cat, zip(*islice(gathered, len(own)), strict=True))
            write_column(episode, "teacher_kls", read_column(episode, "logprobs") - logprobs_T)
        return states

    def _check_pictures(self, episodes: Sequence[Episode]) -> None:
        tower, histories = (
            tower_of(self._policy.model),
            (h for episode in episodes for h in episode.histories),
        )
        for history in histories:
            for picture in set(pictures_in(history.text)):
                assert tower is not None
                tower.processor.expansion(picture)  # This raises if the teacher cannot be shown pictures.
                end = (
                    picture.first_token + tower.encoding(self._policy.model, picture).embeddings_LTD.shape[1]
                )
                if end in (ids := history.token_ids) or end - 1 not in ids:
                    raise TextEnvError(
                        "The teacher needs another number of tokens for a picture than the student."
                    )

    def divergences(
        self, student: Policy, student_TD: Tensor, teacher_TD: Tensor, allowed: Allowed
    ) -> Tensor:
        """Return the reverse KL at each action.

        The logits are computed in chunks, and again for the gradient.
        """

        def chunk(own_TD: Tensor, theirs_TD: Tensor, allowed: Allowed) -> Tensor:
            columns = needed_columns(allowed)
            logits = student.head(own_TD, columns), self._policy.head(theirs_TD.to(own_TD.device), columns)
            width = min(
                part.shape[-1] for part in logits
            )  # A family's sizes may pad their vocabularies apart.
            own_TC, theirs_TC = (restricted(part[:, :width], allowed, columns) for part in logits)
            return reverse_kl(own_TC, theirs_TC, self._temperature)

        if len(student_TD) <= (size := student.logit_rows):
            return chunk(student_TD, teacher_TD, allowed)
        spans = (slice(start, start + size) for start in range(0, len(student_TD), size))
        parts = [
            checkpoint(chunk, student_TD[s], teacher_TD[s], allowed[s], use_reentrant=False) for s in spans
        ]
        return torch.cat(parts)


def open_teacher(settings: TrainSettings, student: ModelSource) -> ModelSource | None:
    """Find the teacher, and refuse one that cannot read the student's episodes, before any weights load."""
    if (name := settings.teacher.model) is None:
        return None
    name = str(model_in(Path(name))) if Path(name).is_dir() else name
    source = ModelSource.open(name, settings.model.trust_remote_code, base_of(name))
    if source.tokenizer.get_vocab() != student.tokenizer.get_vocab():
        raise TextEnvError(
            f"The teacher {name} has another tokenizer, so it cannot score the student's tokens. Store its "
            "episodes with text-env eval --eval_split train --output_dir DIR, and pass --warm_start DIR."
        )
    if (dialect := config_of(name).get("dialect", settings.dialect.name)) != settings.dialect.name:
        raise TextEnvError(
            f"The teacher reads the student's prompts, but was trained with --dialect {dialect}. Pass that."
        )
    source.tower.processor.size = student.tower.processor.size
    limits: list[Any] = [window_of(student.config), settings.rollout.max_length]
    if (window := window_of(source.config)) and window < min(filter(None, limits), default=window + 1):
        raise TextEnvError(f"The teacher reads only {window:,} tokens. Pass --max_length {window}.")
    return source
