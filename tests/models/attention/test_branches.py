"""FlashAttention needs a GPU, so a plain function with its interface stands in for it here."""

from itertools import pairwise

import pytest
import torch

from tests import tiny
from tests.models.attention.test_attention import scores_and_gradients, unlike
from text_env.models.attention import selection
from text_env.models.attention.backends import branches as branch_attention
from text_env.models.decoding.tree_decoder import TreeDecoder
from text_env.models.policy import Policy


@pytest.fixture
def copied_keys(monkeypatch):
    """Switch to attention by branches, and collect the number of keys in each call."""
    counts = []

    def plain(layer, query, key, value, query_offsets, key_offsets, max_queries, max_keys):
        assert (max_queries, max_keys) == (query_offsets.diff().max(), key_offsets.diff().max())
        counts.append(len(key))
        outputs = []
        for rows, keys in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
            parts = [s[a:b].transpose(0, 1) for s, (a, b) in ((query, rows), (key, keys), (value, keys))]
            positions = torch.arange(parts[1].shape[1])
            distances = positions[-parts[0].shape[1] :, None] - positions
            mask = (distances >= 0) & (distances < (layer.window or len(positions)))
            output = torch.nn.functional.scaled_dot_product_attention(
                *parts, mask, scale=layer.scale, enable_gqa=True
            )
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs)

    monkeypatch.setattr(branch_attention, "_flash_attention", plain)
    monkeypatch.setattr(selection, "can_attend_by_branches", lambda *_: True)
    return counts


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_branches_give_the_padded_paths_scores_and_gradients(architecture, copied_keys):
    contexts, model = unlike(6, 40), tiny.model(architecture)
    expected, policy = scores_and_gradients(Policy(model, fast_path=False), contexts), Policy(model)
    assert policy.fast
    copied_keys.clear()
    torch.testing.assert_close(scores_and_gradients(policy, contexts), expected, atol=1e-3, rtol=1e-3)
    assert copied_keys == [sum(len(context.inputs) for context in contexts)] * 2


@torch.no_grad()
def test_a_later_prefill_attends_to_the_cached_part_of_each_path(copied_keys):
    policy, contexts = Policy(tiny.model("llama")), [context.token_ids for context in unlike(4, 20)]
    decoder = TreeDecoder(policy.head, budget=2**14)
    decoder.start([ids[:15] for ids in contexts], room=0)
    copied_keys.clear()
    expected = torch.stack([policy.model(torch.tensor([ids])).logits[0, -1] for ids in contexts])
    torch.testing.assert_close(
        policy.head(decoder.start(contexts, room=0)[1]), expected, atol=1e-4, rtol=1e-4
    )
    assert copied_keys == [sum(map(len, contexts))] * 2


def test_a_long_prompt_is_not_copied_for_each_of_many_short_branches(copied_keys):
    policy = Policy(tiny.model("llama"))
    copied_keys.clear()
    assert len(policy(unlike(20, 1, shared=200), 1.0).logprobs) == 40
    assert not copied_keys
