import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, strategies as st

from tests import tiny
from text_env.models.attention import grouping
from text_env.models.attention.backends.rows import RowAttention
from text_env.models.attention.interface import Layer
from text_env.models.attention.prefix_tree import PrefixTree
from text_env.models.attention.selection import TreeAttention
from text_env.models.decoding.tree_decoder import TreeDecoder
from text_env.models.policy import Context, Policy
from text_env.models.versions import activation_checkpointing_enable


def unlike(count, length, shared=5):
    """Sequences that share a prompt, and in pairs a little more."""
    draw = random.Random(0)
    tails = [[2 + at // 2] * 3 + [at % 2] + draw.choices(range(40), k=length + at) for at in range(count)]
    return [Context([*[7] * shared, *tail], [shared + 1, shared + len(tail) - 1]) for tail in tails]


def scores_and_gradients(policy, contexts):
    logprobs = policy(contexts, 1.0).logprobs
    gradients = torch.autograd.grad(logprobs.sum(), list(policy.model.parameters()))
    return logprobs, torch.cat([gradient.flatten() for gradient in gradients])


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=8),
    st.floats(0, 0.9),
    st.integers(0, 20),
)
def test_blocks_cover_every_query_once_with_every_key_that_it_sees(sequences, cached, call):
    tree = PrefixTree()
    tree.insert_all(sequences)
    seen = tree.visibility(int(cached * len(tree)), len(tree))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grouping, "_GATHER_COST", 1)
        found, _ = grouping.blocks(seen, call)
    assert [row for rows, _ in found for row in range(len(seen))[rows]] in ([], list(range(len(seen))))
    for rows, keys in found:
        assert keys.tolist() == seen[rows].any(0).nonzero()[0].tolist()


@pytest.mark.parametrize("architecture", tiny.FAST)
@pytest.mark.parametrize("variant", ["plain", "checkpointed", "eager"])
def test_attention_by_blocks_gives_the_padded_paths_scores_and_gradients(architecture, variant):
    # Gemma 2 has only eager attention, whose padding mask overflows in float64.
    is_eager = variant == "eager" or architecture == "gemma2"
    dtype = torch.float32 if architecture == "gemma2" else torch.float64
    contexts, model = unlike(6, 90), tiny.model(architecture).to(dtype)
    expected = scores_and_gradients(Policy(model, fast_path=False), contexts)
    if variant == "checkpointed":
        activation_checkpointing_enable(model)
    model.set_attn_implementation(kind := "eager" if is_eager else "sdpa")
    policy = Policy(model)
    assert policy.fast
    # Llama's eager attention takes its softmax in float32.
    torch.testing.assert_close(scores_and_gradients(policy, contexts), expected, atol=1e-4, rtol=1e-4)
    assert model.config._attn_implementation == kind


def test_unlike_episodes_in_one_pack_pay_little_for_each_others_tokens(monkeypatch):
    policy, pairs, original = (
        Policy(tiny.model("llama")),
        [],
        torch.nn.functional.scaled_dot_product_attention,
    )

    def counted(query, key, *rest, **options):
        pairs.append(query.shape[2] * key.shape[2])
        return original(query, key, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counted)
    policy(contexts := unlike(20, 150), 1.0)
    assert 0 < sum(pairs) <= tiny.SIZES["num_hidden_layers"] * sum(len(c.inputs) ** 2 for c in contexts)


def kernel_inputs_off_the_cpu(sequences, cached, cache, monkeypatch):
    tree, inputs = PrefixTree(), []
    tree.insert_all(sequences)
    attention = TreeAttention(tree, cached, len(tree), SimpleNamespace(device=torch.device("meta")))

    def kernel(query, key, value, *_, **__):
        inputs.extend([key, value])
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", kernel)
    query, states = torch.empty(6, len(tree) - cached, 8, device="meta"), cache[:, : len(tree)]
    assert attention(Layer(None, None, None, None), query, states, states).shape == (len(tree) - cached, 6, 8)
    return inputs


@pytest.mark.parametrize("sequences", [[[1, 2, 3], [1, 4]], [[1, 2, 3]]])
def test_off_the_cpu_the_kernel_gets_no_keys_with_a_stride_of_zero(sequences, monkeypatch):
    inputs = kernel_inputs_off_the_cpu(sequences, 0, torch.empty(2, 9, 8, device="meta"), monkeypatch)
    assert min(stride for states in inputs for stride in states.stride()) > 0


def test_off_the_cpu_decoding_reads_the_cache_in_place(monkeypatch):
    cache = torch.empty(2, 9, 8, device="meta")
    inputs = kernel_inputs_off_the_cpu([[1, 2, 3], [1, 2, 4]], 2, cache, monkeypatch)
    assert [states._base is cache for states in inputs] == [True, True]


@pytest.mark.parametrize("shared", [0, 5])
@pytest.mark.parametrize("architecture", tiny.FAST)
def test_many_rows_attend_to_their_own_keys_and_get_the_same_numbers(architecture, shared, monkeypatch):
    def decoded():
        decoder = TreeDecoder(policy.head, budget=2**14)
        decoder.start([context.token_ids for context in unlike(24, 30, shared)], room=0)
        calls.clear()
        return decoder.advance(range(24), [[3, 4][: 1 + row % 2] for row in range(24)])

    policy, calls, original = Policy(tiny.model(architecture)), [], RowAttention.__call__
    monkeypatch.setattr(RowAttention, "__call__", lambda *inputs: calls.append(1) or original(*inputs))
    with torch.no_grad():
        by_rows = decoded()
        assert len(calls) == (0 if architecture == "gemma2" else 2)  # Gemma 2 has a soft cap.
        monkeypatch.setattr(RowAttention, "if_cheaper", lambda *_: None)
        torch.testing.assert_close(by_rows, decoded(), atol=1e-4, rtol=1e-4)


def test_a_policy_turns_cudnns_attention_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    Policy(tiny.model("llama"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
