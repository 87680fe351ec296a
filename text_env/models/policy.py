"""A language model and its value head, as one module whose forward is the packed pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import passes
from .grouping import group
from .onednn import use_onednn
from .passes import Model
from .path import why_padded
from .prefix_tree import PrefixTree

LOGITS_AT_ONCE = 2**24  # numbers, so 64 MB in float32


@dataclass(frozen=True)
class Context:
    """One context window, as the model saw it."""

    token_ids: list[int]
    actions: list[int]
    """Positions of the tokens that the model chose, ascending; at least one, and never position 0."""

    @property
    def inputs(self) -> list[int]:
        """The tokens that an action depends on. Whatever follows the last one is never computed."""
        return self.token_ids[: self.actions[-1]]


class Scores(NamedTuple):
    """One entry for each action, context by context."""

    logprobs: Tensor
    values: Tensor
    entropies: Tensor
    """For the logs; carries no gradient."""


def window_of(config: Any) -> int | None:
    """The most tokens that a model takes, where it has a limit."""
    window = getattr(config.get_text_config(), "max_position_embeddings", None)
    return window if window and window > 0 else None


class Policy(nn.Module):
    def __init__(self, model: Model, fast_path: bool = True) -> None:
        super().__init__()
        self.model = model
        if fast_path:
            use_onednn(model)
        self.why_padded = why_padded(model, fast_path)
        self.window = window_of(model.config)
        self._vocabulary, width = model.get_output_embeddings().weight.shape
        dtype = torch.promote_types(model.dtype, torch.float32)
        self.value_head = nn.Linear(width, 1, device=model.device, dtype=dtype)
        # From zero, so that the first advantages are the rewards and not the noise of a random critic.
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)
        self.eval()

    @property
    def fast(self) -> bool:
        return self.why_padded is None

    def forward(self, contexts: Sequence[Context], temperature: float) -> Scores:
        hidden_TD = self._tree_states(contexts) if self.fast else self._padded_states(contexts)
        targets_T = torch.tensor(
            [c.token_ids[a] for c in contexts for a in c.actions], device=hidden_TD.device
        )
        size = max(1, LOGITS_AT_ONCE // self._vocabulary)
        if len(targets_T) <= size:
            logprobs_T, entropies_T = self._score(hidden_TD, targets_T, temperature)
        else:
            # Each chunk's logits are dropped at once, and made again in the backward pass.
            chunks = [
                checkpoint(self._score, hidden, targets, temperature, use_reentrant=False)
                for hidden, targets in zip(hidden_TD.split(size), targets_T.split(size), strict=True)
            ]
            logprobs_T, entropies_T = (torch.cat(column) for column in zip(*chunks, strict=True))
        return Scores(logprobs_T, self.values(hidden_TD), entropies_T)

    def packs(self, contexts: Sequence[Context], pack_tokens: int) -> list[list[int]]:
        """The contexts' indices, in groups that each make one forward pass."""
        return group([context.inputs for context in contexts], pack_tokens, as_tree=self.fast)

    @torch.no_grad()
    def score(self, contexts: Sequence[Context], temperature: float, pack_tokens: int) -> list[Scores]:
        """Each context's scores, with no gradient."""
        found: dict[int, Scores] = {}
        for pack in self.packs(contexts, pack_tokens):
            sizes = [len(contexts[index].actions) for index in pack]
            columns = (column.split(sizes) for column in self([contexts[i] for i in pack], temperature))
            found.update(zip(pack, map(Scores, *columns), strict=True))
        return [found[index] for index in range(len(contexts))]

    def values(self, hidden_TD: Tensor) -> Tensor:
        values_T1: Tensor = self.value_head(hidden_TD.to(self.value_head.weight))
        return values_T1[:, 0]

    def _tree_states(self, contexts: Sequence[Context]) -> Tensor:
        tree, nodes = PrefixTree(), []
        for context in contexts:
            path = tree.insert(context.inputs)
            nodes += [path[action - 1] for action in context.actions]
        return passes.tree_states(self.model, tree, 0, len(tree))[nodes]

    def _padded_states(self, contexts: Sequence[Context]) -> Tensor:
        # Padding on the right comes after every real token, so no kind of layer can carry it into one.
        ids, mask = passes.padded([context.inputs for context in contexts], "right", self.model.device)
        hidden = passes.hidden_states(self.model, input_ids=ids, attention_mask=mask, use_cache=False)
        rows = [row for row, context in enumerate(contexts) for _ in context.actions]
        return hidden[rows, [action - 1 for context in contexts for action in context.actions]]

    def _score(self, hidden_TD: Tensor, targets_T: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logits_TV = (passes.head_logits if self.fast else passes.own_logits)(self.model, hidden_TD)
        logprobs_TV = passes.log_probabilities(logits_TV, temperature)
        with torch.no_grad():
            entropies_T = -logprobs_TV.exp().mul_(logprobs_TV).nansum(-1)
        return logprobs_TV.gather(-1, targets_T[:, None])[:, 0], entropies_T
