"""A language model and its value head, as one module whose forward is the packed pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import GELUTanh, NewGELUActivation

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
    encoded: int = 0
    """For a seq2seq model, how many of the tokens went to its encoder."""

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
    def __init__(self, model: Model, fast_path: bool = True, value_head: nn.Linear | None = None) -> None:
        super().__init__()
        self.model = model
        _keep_trainable(model)
        if fast_path:
            use_onednn(model)
            _fuse_activations(model)
        self.why_padded = why_padded(model, fast_path)
        self.window = window_of(model.config)
        self.value_head = value_head or _zero_head(model)
        self.eval()

    @property
    def fast(self) -> bool:
        return self.why_padded is None

    def forward(self, contexts: Sequence[Context], temperature: float) -> Scores:
        hidden_TD = self.states(contexts)
        targets_T = torch.tensor(
            [c.token_ids[a] for c in contexts for a in c.actions], device=hidden_TD.device
        )
        size = self.logit_rows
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

    @property
    def logit_rows(self) -> int:
        """How many tokens' logits may be held at once."""
        return max(1, LOGITS_AT_ONCE // int(self.model.get_output_embeddings().weight.shape[0]))

    def states(self, contexts: Sequence[Context]) -> Tensor:
        """The LM head's input for each action."""
        return self._tree_states(contexts) if self.fast else self._padded_states(contexts)

    def distribution(self, hidden_TD: Tensor, temperature: float) -> Tensor:
        """Log-probabilities over the whole vocabulary."""
        logits_TV = (passes.head_logits if self.fast else passes.own_logits)(self.model, hidden_TD)
        return passes.log_probabilities(logits_TV, temperature)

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
        logprobs_TV = self.distribution(hidden_TD, temperature)
        with torch.no_grad():
            entropies_T = -logprobs_TV.exp().mul_(logprobs_TV).nansum(-1)
        return logprobs_TV.gather(-1, targets_T[:, None])[:, 0], entropies_T


def _zero_head(model: Model) -> nn.Linear:
    """From zero, so that the first advantages are the rewards and not the noise of a random critic."""
    width, dtype = (
        model.get_output_embeddings().weight.shape[1],
        torch.promote_types(model.dtype, torch.float32),
    )
    head = nn.Linear(width, 1, device=model.device, dtype=dtype)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head


def _fuse_activations(model: Model) -> None:
    """GPT-2 spells out its GELU in eight operations, each of which makes a tensor. torch has it in one."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, GELUTanh())


def _keep_trainable(model: Model) -> None:
    """On some CPUs bitsandbytes repacks 4-bit weights in eval mode, for a kernel that is for inference."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
