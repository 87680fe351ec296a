"""The baseline: `model.generate` and a padded update, with nothing but transformers and peft.

It repeats the work of a run's episodes: it takes their prompts, replies and advantages, and writes turns of
the same length. It has no critic, and takes its old log-probabilities from `generate`, which both favour it.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from text_env import Episode

from .plan import LEARNING_RATE, Check
from .results import Speed


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN plans again for every shape, which would slow the baseline's decoding and flatter the ratio."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


class Baseline:
    """The model in `folder`, with the LoRA adapter of one of the run's checkpoints."""

    def __init__(self, check: Check, folder: Path, adapter: Path, device: str) -> None:
        self._work, self._device = check.work, device
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=check.dtype, device_map={"": device})
        self._model: Any = PeftModel.from_pretrained(base, adapter, is_trainable=True)
        self._weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.Adam(self._weights, lr=LEARNING_RATE, fused=True)

    @torch.no_grad()
    def largest_gap(self, episodes: Sequence[Episode]) -> float:
        """Return the largest difference between the episodes' log-probabilities and this model's."""
        ids, mask, is_action = self._recorded(episodes)
        logprobs = torch.cat(
            [self._logprobs(ids[rows], mask[rows], is_action[rows]) for rows in self._micro_batches(ids)]
        )
        return float((logprobs - self._column(episodes, "logprobs")).abs().max())

    def share_not_followed(self, episodes: Sequence[Episode]) -> float:
        """Undo the adapter's first update, and return the share of the gradient that it did not follow.

        LoRA's B starts at zero, so the first update leaves A as it was, and Adam moves each entry of B
        against the sign of its gradient. The share is weighted by the size of the entries, and is that of the
        worst matrix. It is 0 for the right update, about 0.5 for an unrelated one, and 1 for none.
        """
        matrices = [weight for name, weight in self._model.named_parameters() if "lora_B" in name]
        moves = [matrix.detach().sign() for matrix in matrices]
        for matrix in matrices:
            torch.nn.init.zeros_(matrix)
        self._backward(
            *self._recorded(episodes), *(self._column(episodes, name) for name in ("logprobs", "advantages"))
        )
        shares = [
            (matrix.grad.abs() * (move != -matrix.grad.sign())).sum() / matrix.grad.abs().sum()
            for matrix, move in zip(matrices, moves, strict=True)
        ]
        self._optimizer.zero_grad()
        return float(torch.stack(shares).max())

    def step(self, episodes: Sequence[Episode]) -> Speed:
        started = self._now()
        ids, mask, is_action, old_logprobs = self._rollout(episodes)
        played = self._now()
        self._backward(ids, mask, is_action, old_logprobs, self._column(episodes, "advantages"))
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return Speed(old_logprobs.numel(), played - started, self._now() - played)

    def _rollout(self, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the ids, their attention mask, the action mask and the actions' log-probabilities."""
        ids, mask = self._padded([episode.histories[0].segments[0].token_ids for episode in episodes])
        is_action, logprobs = torch.zeros_like(mask, dtype=torch.bool), []
        for segments in zip(*(episode.histories[0].segments[1:] for episode in episodes), strict=True):
            if is_turn := segments[0].source == "model":
                output = self._model.generate(
                    input_ids=ids,
                    attention_mask=mask,
                    max_new_tokens=len(segments[0].token_ids),
                    do_sample=True,
                    top_k=0,
                    pad_token_id=0,
                    output_logits=True,
                    return_dict_in_generate=True,
                )
                new = output.sequences[:, ids.shape[1] :]
                logprobs.append(_chosen(torch.stack(output.logits, 1), new))
                del output  # It holds the KV cache.
            else:
                new = torch.tensor([segment.token_ids for segment in segments], device=self._device)
            ids, mask = torch.cat([ids, new], 1), torch.cat([mask, torch.ones_like(new)], 1)
            is_action = torch.cat([is_action, torch.full_like(new, is_turn, dtype=torch.bool)], 1)
        return ids, mask, is_action, torch.cat(logprobs, 1)

    def _recorded(self, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the episodes' own token ids, their attention mask, and which of them are actions."""
        histories = [episode.histories[0] for episode in episodes]
        ids, mask = self._padded([history.token_ids for history in histories])
        return ids, mask, self._padded([history.mask for history in histories])[0].bool()

    def _backward(
        self, ids: Tensor, mask: Tensor, is_action: Tensor, old: Tensor, advantages: Tensor
    ) -> None:
        for rows in self._micro_batches(ids):
            ratio = (self._logprobs(ids[rows], mask[rows], is_action[rows]) - old[rows]).exp()
            surrogate = torch.minimum(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
            (-surrogate.sum() / old.numel()).backward()

    def _logprobs(self, ids: Tensor, mask: Tensor, is_action: Tensor) -> Tensor:
        """Return `[rows, actions]`. After left padding, every row has its actions in the same columns."""
        columns = is_action[0].nonzero()[:, 0]
        logits = self._model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=columns - 1,
            use_cache=False,
        ).logits
        return _chosen(logits, ids[:, columns])

    def _micro_batches(self, ids: Tensor) -> list[slice]:
        count = max(self._work.micro_batch_tokens // ids.shape[1], 1)
        return [slice(start, start + count) for start in range(0, len(ids), count)]

    def _padded(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        ids, mask = (
            pad_sequence(part, batch_first=True, padding_side="left").to(self._device)
            for part in (tensors, [torch.ones_like(tensor) for tensor in tensors])
        )
        return ids, mask

    def _column(self, episodes: Sequence[Episode], name: str) -> Tensor:
        rows = [
            [number for s in episode.model_segments for number in getattr(s, name)] for episode in episodes
        ]
        return torch.tensor(rows, device=self._device)

    def _now(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def _chosen(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, ids[..., None])[..., 0]
