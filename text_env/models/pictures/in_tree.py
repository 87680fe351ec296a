"""Shows the pictures among a prefix tree's nodes to the model: their embeddings, positions and attention.

In tensor names, T is the nodes of a pass, D the model's width, L the layers and A the axes of a position.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...records.picture import is_picture_token, picture_and_index
from .tower import Encoding, tower_of

_AXES = 3
_shifts = WeakKeyDictionary[Any, dict[int, int]]()


class Tree(Protocol):
    tokens: list[int]
    parents: list[int]
    positions: list[int]


class _Run(NamedTuple):
    """Nodes of one picture that follow each other."""

    nodes: slice
    """Their places in the pass."""
    indices: slice
    """Their places in the picture."""
    encoding: Encoding


@contextmanager
def tree_inputs(model: Any, tree: Tree, start: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the nodes' ids, or their embeddings if they have a picture, and their positions."""
    tokens, device, runs = tree.tokens[start:stop], model.device, _runs(model, tree, start, stop)
    inputs = torch.tensor(
        [[0 if is_picture_token(t) else t for t in tokens] if runs else tokens], device=device
    )
    positions = torch.tensor([tree.positions[start:stop]])
    if (tower := tower_of(model)) and tower.has_axes:
        positions = positions + torch.tensor(shifts_after(model, tree, tree.parents[start:stop]))
        positions = positions.repeat(_AXES, 1, 1)
        for nodes, indices, encoding in runs:
            assert encoding.offsets_AT is not None
            positions[:, 0, nodes] += encoding.offsets_AT[:, indices]
    with ExitStack() as hooks:
        if runs:
            is_picture_1T = torch.tensor([list(map(is_picture_token, tokens))], device=device)
            inputs = model.get_input_embeddings()(inputs)
            first, *deeper = torch.cat([run.encoding.embeddings_LTD[:, run.indices] for run in runs], 1).to(
                inputs
            )
            inputs = inputs.masked_scatter(is_picture_1T[..., None], first)
            if deeper:
                more = {"visual_pos_masks": is_picture_1T, "deepstack_visual_embeds": deeper}
                register = model.get_decoder().register_forward_pre_hook
                hooks.enter_context(register(lambda _, args, kwargs: (args, kwargs | more), with_kwargs=True))
        yield inputs, positions.to(device)


def seen_ahead(model: Any, tree: Tree, start: int, stop: int) -> list[tuple[int, int]]:
    """Return each node that sees later ones, with their number. They are the next nodes of the tree."""
    pairs = [
        (node, count)
        for nodes, indices, encoding in _runs(model, tree, start, stop)
        if encoding.ahead_T is not None
        for node, count in enumerate(encoding.ahead_T[indices].tolist(), start + nodes.start)
        if count
    ]
    is_whole = all(node + n < stop and tree.tokens[node + n] == tree.tokens[node] + n for node, n in pairs)
    assert is_whole, "A pass must not end inside a picture."
    return pairs


def shifts_after(model: Any, tree: Tree, nodes: Sequence[int]) -> list[int]:
    """Return what the pictures up to each node add to the position of its child."""
    if not (tower := tower_of(model)) or not tower.has_axes:
        return [0] * len(nodes)
    known = _shifts.setdefault(tree, {-1: 0})
    for node in nodes:
        unknown = []
        while node not in known:
            unknown.append(node)
            node = tree.parents[node]
        for later in reversed(unknown):
            known[later] = known[tree.parents[later]]
            if is_picture_token(tree.tokens[later]):
                picture, index = picture_and_index(tree.tokens[later])
                encoding = tower.encoding(model, picture)
                known[later] += encoding.shift if index + 1 == encoding.embeddings_LTD.shape[1] else 0
    return [known[node] for node in nodes]


def _runs(model: Any, tree: Tree, start: int, stop: int) -> list[_Run]:
    tokens, runs, tower = tree.tokens[start:stop], list[_Run](), tower_of(model)
    if not is_picture_token(max(tokens)):
        return runs
    assert tower is not None, "Only a model's own processor writes the tokens of a picture."
    first = 0
    for end in range(1, len(tokens) + 1):
        if end == len(tokens) or tokens[end] != tokens[end - 1] + 1:
            if is_picture_token(tokens[first]):
                picture, index = picture_and_index(tokens[first])
                runs.append(
                    _Run(slice(first, end), slice(index, index + end - first), tower.encoding(model, picture))
                )
            first = end
    return runs
