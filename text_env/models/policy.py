"""The policy: a language model and its value head, in one module that runs on packed contexts."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation

from ..records.picture import Picture
from .attention.grouping import group
from .attention.interface import supports_block_attention
from .attention.prefix_tree import PrefixTree
from .forward import passes
from .forward.allowed import Allowed
from .forward.critic import ValueHead
from .forward.head import Head
from .forward.logprobs import Choices, logprobs_and_entropies
from .forward.longrope import long_frequencies, longest_short_context
from .forward.passes import Model
from .forward.shared_prefix import SharedPrefix, plan_packs
from .kernels.fused_norms import fused_norms
from .kernels.lora_layer import use_fast_lora
from .kernels.onednn import align_small_weights, use_onednn
from .path import why_padded
from .pictures.tower import tower_of
from .shards import is_sharded
from .versions import keep_attention_cap

LOGITS_AT_ONCE = 2**24  # This many logits take 64 MB in float32.
_GPU_LOGITS_FACTOR = 8  # A GPU takes larger chunks, because each chunk reads the whole LM head.


@dataclass(frozen=True)
class Context:
    """One context window, as the model saw it."""

    token_ids: list[int]
    actions: list[int]
    """The positions of the tokens that the model chose, in order. There is at least one, and none is 0."""
    encoded: int = 0
    """For a seq2seq model, the number of leading tokens that went to its encoder."""
    allowed: Allowed = ()
    """For each action, the tokens that a constraint allowed. It is empty if there was no constraint."""
    pictures: Sequence[Picture] = ()
    """The pictures that its tokens stand for. They stay in memory for as long as the context does."""

    @property
    def inputs(self) -> list[int]:
        """The tokens before the last action. Later tokens affect no action, so they are never computed."""
        return self.token_ids[: self.actions[-1]]


class PolicyOutputs(NamedTuple):
    """Each tensor has one entry per action, in the order of the contexts."""

    logprobs: Tensor
    values: Tensor
    entropies: Tensor
    """They carry a gradient only if the algorithm has an `entropy_coef`."""


def allowed_tokens(contexts: Sequence[Context]) -> Allowed:
    return [tokens for context in contexts for tokens in context.allowed or [None] * len(context.actions)]


def window_of(config: Any) -> int | None:
    """Return the model's context window in tokens, or None if it has no limit."""
    window = getattr(config.get_text_config(), "max_position_embeddings", None)
    return window if window and window > 0 else None


class Policy(nn.Module):
    def __init__(self, model: Model, fast_path: bool = True, value_head: nn.Linear | None = None) -> None:
        super().__init__()
        self.model = model
        _keep_trainable(model)
        # cuDNN's attention makes a new plan for every shape, and almost every pass has another shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        keep_attention_cap(model)
        align_small_weights(model)
        if fast_path:
            use_onednn(model)
            use_fast_lora(model)
            _fuse_activations(model)
        self.head = Head.of(model.eval())
        self.why_padded = why_padded(self.head, fast_path)
        if self.why_padded and (tower := tower_of(model)):
            tower.processor.obstacle = f"the padded path, which the model takes because {self.why_padded}"
        self.longest_short_context = longest_short_context(model)
        self.window = window_of(model.config)
        self.value_head = value_head or ValueHead(model)
        self.is_sharded = is_sharded(model)
        # A sharded layer has its weights only during a pass, so nothing can be prepared from them.
        self.fuses_norms = fast_path and model.device.type != "cpu" and not self.is_sharded
        self.save_model: Callable[[Path], Any] = model.save_pretrained
        """Writes the model, or only its adapter, to a folder. The main process calls it, inside `on_main`."""
        self.eval()

    @property
    def fast(self) -> bool:
        return self.why_padded is None

    @property
    def base_name(self) -> str:
        """The name or folder of the full weights. A saved adapter refers to its base by this."""
        adapter = getattr(self.model, "active_peft_config", None)
        return str(adapter.base_model_name_or_path if adapter else self.model.name_or_path)

    @base_name.setter
    def base_name(self, name: str) -> None:
        if adapter := getattr(self.model, "active_peft_config", None):
            adapter.base_model_name_or_path = name

    @property
    def base_revision(self) -> str | None:
        """The commit of the full weights, if text-env loaded them from the hub."""
        return getattr(self.model, "hub_commit", None)

    def forward(
        self,
        contexts: Sequence[Context],
        temperature: float,
        prefix: SharedPrefix | None = None,
        entropy_gradient: bool = False,
    ) -> PolicyOutputs:
        return self.outputs(self.states(contexts, prefix), contexts, temperature, entropy_gradient)

    def outputs(
        self,
        hidden_TD: Tensor,
        contexts: Sequence[Context],
        temperature: float,
        entropy_gradient: bool = False,
    ) -> PolicyOutputs:
        """Apply the heads to the result of `states`."""
        choices = Choices(
            [context.token_ids[action] for context in contexts for action in context.actions],
            allowed_tokens(contexts),
        )
        logprobs_T, entropies_T = logprobs_and_entropies(
            self.head, hidden_TD, choices, temperature, self.logit_rows, entropy_gradient
        )
        return PolicyOutputs(logprobs_T, self.values(hidden_TD), entropies_T)

    def packs(self, contexts: Sequence[Context], pack_tokens: int) -> list[list[int]]:
        """Pack the contexts, and return the indices in each pack. A pack takes one forward pass."""
        return group([context.inputs for context in contexts], pack_tokens, as_tree=self.fast)

    def prefix_and_packs(
        self, contexts: Sequence[Context], pack_tokens: int
    ) -> tuple[SharedPrefix | None, list[list[int]]]:
        """Pack the contexts, and compute their shared prefix if several packs would otherwise repeat it.

        Pass the prefix to `forward` with each pack. After the packs' backward passes, call its `backward`.
        """
        # The prefix's backward pass begins inside a layer, where FSDP2 would not have gathered the weights.
        can_share = self.fast and not self.is_sharded and supports_block_attention(self.model)
        if not contexts or not can_share or any(self.is_long(context.actions[-1]) for context in contexts):
            return None, self.packs(contexts, pack_tokens)
        # The token before an action must be in a pack, because its hidden state predicts the action.
        limit = min(context.actions[0] for context in contexts) - 1
        length, packs = plan_packs([context.inputs for context in contexts], limit, pack_tokens)
        return SharedPrefix(self.model, contexts[0].token_ids[:length]) if length else None, packs

    def evaluate(
        self, contexts: Sequence[Context], temperature: float, pack_tokens: int
    ) -> list[PolicyOutputs]:
        """Return the outputs for each context, without gradients."""
        parts = self._by_context(contexts, pack_tokens, lambda pack, prefix: self(pack, temperature, prefix))
        return [PolicyOutputs(*columns) for columns in parts]

    def states_by_context(self, contexts: Sequence[Context], pack_tokens: int) -> list[Tensor]:
        """Return the result of `states` for each context, without gradients."""
        parts = self._by_context(contexts, pack_tokens, lambda pack, prefix: [self.states(pack, prefix)])
        return [hidden_TD for (hidden_TD,) in parts]

    @torch.no_grad()
    def _by_context(
        self,
        contexts: Sequence[Context],
        pack_tokens: int,
        compute: Callable[[list[Context], SharedPrefix | None], Sequence[Tensor]],
    ) -> list[tuple[Tensor, ...]]:
        results: dict[int, tuple[Tensor, ...]] = {}
        with self.fused_norms():
            prefix, packs = self.prefix_and_packs(contexts, pack_tokens)
            for pack in packs:
                sizes = [len(contexts[index].actions) for index in pack]
                columns = compute([contexts[index] for index in pack], prefix)
                parts = zip(*(column.split(sizes) for column in columns), strict=True)
                results.update(zip(pack, parts, strict=True))
        return [results[index] for index in range(len(contexts))]

    @property
    def logit_rows(self) -> int:
        """The maximum number of tokens whose logits are held in memory at once."""
        logits = LOGITS_AT_ONCE * (_GPU_LOGITS_FACTOR if self.model.device.type == "cuda" else 1)
        return max(1, logits // int(self.model.get_output_embeddings().weight.shape[0]))

    def states(self, contexts: Sequence[Context], prefix: SharedPrefix | None = None) -> Tensor:
        """Return the LM head's input for each action."""
        if prefix:
            return self._tree_states(contexts, prefix)
        compute = self._tree_states if self.fast else self._padded_states
        is_long = [self.is_long(action) for context in contexts for action in context.actions]
        if len(set(is_long)) == 1:
            return compute(contexts)
        parts = []
        for long in False, True:
            halves = (replace(c, actions=[a for a in c.actions if self.is_long(a) == long]) for c in contexts)
            parts.append(compute([half for half in halves if half.actions]))
        return torch.cat(parts)[torch.tensor(is_long).argsort(stable=True).argsort()]

    def is_long(self, length: int) -> bool:
        """Whether longrope computes a context of this length with its long frequencies."""
        return self.longest_short_context is not None and length > self.longest_short_context

    def length_limit(self, length: int) -> float:
        """Return how long a context may grow before it must be computed again.

        Only contexts with the same limit can share a pass or a cache.
        """
        return math.inf if self.is_long(length) else self.longest_short_context or math.inf

    def prefilling(self, length: int) -> AbstractContextManager[None]:
        """Surround the passes that compute a context of this length part by part."""
        return long_frequencies(self.model) if self.is_long(length) else nullcontext()

    def fused_norms(self) -> AbstractContextManager[None]:
        """Surround a rollout, or an update's forward and backward passes."""
        return fused_norms(self.model) if self.fuses_norms else nullcontext()

    def distribution(self, hidden_TD: Tensor, temperature: float) -> Tensor:
        """Return log-probabilities over the whole vocabulary."""
        return passes.log_probabilities(self.head(hidden_TD), temperature)

    def values(self, hidden_TD: Tensor) -> Tensor:
        values_T1: Tensor = self.value_head(hidden_TD.to(self.value_head.weight))
        return values_T1[:, 0]

    def _tree_states(self, contexts: Sequence[Context], prefix: SharedPrefix | None = None) -> Tensor:
        tree, nodes = PrefixTree(), []
        for path, context in zip(tree.insert_all([c.inputs for c in contexts]), contexts, strict=True):
            nodes += [path[action - 1] for action in context.actions]
        if prefix:
            return prefix.states_after(tree)[[node - prefix.length for node in nodes]]
        return passes.tree_states(self.model, tree, 0, len(tree))[nodes]

    def _padded_states(self, contexts: Sequence[Context]) -> Tensor:
        # Right padding follows every real token, so no kind of layer can let it affect one.
        ids, mask = passes.padded([context.inputs for context in contexts], "right", self.model.device)
        hidden = passes.hidden_states(self.model, input_ids=ids, attention_mask=mask, use_cache=False)
        rows = [row for row, context in enumerate(contexts) for _ in context.actions]
        return hidden[rows, [action - 1 for context in contexts for action in context.actions]]


def _fuse_activations(model: Model) -> None:
    """Replace GPT-2's GELU, whose eight operations each allocate a tensor, with torch's single operation."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, GELUTanh())


def _keep_trainable(model: Model) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for an inference-only kernel.

    It does that in eval mode on some CPUs.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
