"""Each way of showing a picture to a decoder, against the model's own processor and eager pass."""

import pytest
import torch
from transformers import AutoModelForMultimodalLM

from tests import pictures
from text_env.algorithms.actions import contexts_of, read_column
from text_env.config.settings import PlaySettings
from text_env.engines.engine import GenerationRequest
from text_env.engines.local import LocalEngine
from text_env.models.decoding import tree_decoder
from text_env.models.pictures import tower
from text_env.models.policy import Context
from text_env.records.episode import Problem
from text_env.records.picture import LABEL, is_picture_token, pictures_in
from text_env.rollout.runner import Runner
from text_env.rollout.setup import load_model_player
from text_env.tasks.defaults import resolve

pytestmark = pytest.mark.usefixtures("in_tmp")
PROBLEMS = [Problem("train", seed) for seed in (0, 1, 2)]


def played(family, **options):
    task, settings = resolve(PlaySettings, {"task": pictures.task, "picture_size": None} | options)
    player, policy = load_model_player(pictures.save("model", family), task, settings)
    runner = Runner.from_settings(task, settings, player)
    return policy, list(runner.play(task, PROBLEMS, 0)), runner


def own_inputs(family, history, form=None, **options):
    processor = pictures.processor(family)
    images = [picture.image() for picture in pictures_in(history.text)]
    text = LABEL.sub(form or processor.image_token, history.text)
    return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt", **options)


def own_logprobs(model, inputs, context):
    ids, logits = inputs["input_ids"][0], model(**inputs, use_cache=False).logits[0]
    shown = [model.config.image_token_id if is_picture_token(t) else t for t in context.token_ids]
    assert ids.tolist() == shown
    allowed = context.allowed or [range(logits.shape[1])] * len(context.actions)
    rows = zip(context.actions, map(list, allowed), strict=True)
    return torch.stack([logits[a - 1, ids[a]] - logits[a - 1, among].logsumexp(0) for a, among in rows])


@pytest.mark.parametrize("family", pictures.FAMILIES)
def test_log_probabilities_and_gradients_match_the_eager_pass_over_several_turns(family):
    options = {"size": {"longest_edge": 32}} if family == "idefics3" else {}
    policy, episodes, _ = played(family, picture_size=32 if options else None)
    assert policy.fast
    reference = AutoModelForMultimodalLM.from_pretrained("model", attn_implementation="eager")
    contexts = [context for episode in episodes for context in contexts_of(episode)]
    histories = [history for episode in episodes for history in episode.histories]
    assert [len(pictures_in(history.text)) for history in histories[:2]] == [5, 4]
    pairs = zip(histories, contexts, strict=True)
    expected = torch.cat([own_logprobs(reference, own_inputs(family, h, **options), c) for h, c in pairs])
    sampled = torch.cat([read_column(episode, "logprobs") for episode in episodes])
    expected.sum().backward()

    prefix, packs = policy.prefix_and_packs(contexts, 200)
    trained = {}
    for pack in packs:
        (logprobs := policy([contexts[i] for i in pack], 1, prefix).logprobs).sum().backward()
        trained.update(zip(pack, logprobs.split([len(contexts[i].actions) for i in pack]), strict=True))
    assert prefix is not None
    prefix.backward()
    trained = torch.cat([trained[index] for index in range(len(contexts))])
    torch.testing.assert_close((sampled, trained), (expected, expected), atol=2e-4, rtol=0)
    ours, theirs = (dict(model.get_decoder().named_parameters()) for model in (policy.model, reference))
    for name, weight in theirs.items():
        torch.testing.assert_close(ours[name].grad, weight.grad, atol=2e-3 * weight.grad.abs().max(), rtol=0)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", "qwen3_5"])
@pytest.mark.parametrize("mode", ["run_ahead_steps", "speculative", "serves_clients"])
def test_each_way_of_decoding_agrees_with_the_update(family, mode, monkeypatch):
    policy, episodes, _ = played(family)
    monkeypatch.setattr(tree_decoder, "_PREFILL_TOKENS", 3)  # Passes would end inside pictures.
    engine = LocalEngine(policy)
    setattr(engine, mode, {"run_ahead_steps": 4, "speculative": family != "qwen3_5"}.get(mode, True))
    prompts = [episode.histories[1].segments[0].token_ids for episode in episodes]
    generations = engine.generate([GenerationRequest(ids, 9, seed=(n,)) for n, ids in enumerate(prompts)])
    contexts = [
        Context(g.context, list(range(len(g.request.prompt_ids), len(g.context)))) for g in generations
    ]
    sampled = torch.tensor([logprob for generation in generations for logprob in generation.logprobs])
    torch.testing.assert_close(policy(contexts, 1).logprobs, sampled, atol=2e-4, rtol=0)


def test_a_dialect_without_turns_keeps_the_tokens_that_the_template_puts_around_a_picture():
    policy, (episode, *_), _ = played("qwen2_5_vl", dialect="request_call")
    inputs = own_inputs("qwen2_5_vl", episode.histories[0], "<|vision_start|><|image_pad|><|vision_end|>")
    expected = own_logprobs(policy.model, inputs, contexts_of(episode)[0])
    torch.testing.assert_close(read_column(episode, "logprobs")[: len(expected)], expected, atol=2e-4, rtol=0)


def test_the_tower_encodes_each_picture_once_and_forgets_the_oldest_past_its_limit(monkeypatch):
    encoded, encode = [], tower.Tower._encode
    monkeypatch.setattr(tower.Tower, "_encode", lambda *args: encoded.append(args[2]) or encode(*args))
    policy, episodes, runner = played("llava")
    contexts = [context for episode in episodes for context in contexts_of(episode)]
    before = policy(contexts, 1).logprobs
    list(runner.play(pictures.task, PROBLEMS, 0))
    assert len(encoded) == len(set(encoded)) > 4
    assert not any(is_picture_token(c.token_ids[action]) for c in contexts for action in c.actions)

    monkeypatch.setattr(tower, "CACHE_BYTES", 5000)
    assert policy(contexts, 1).logprobs.equal(before)
    assert len(encoded) > len(set(encoded))
    assert len(tower.tower_of(policy.model)._recent) == 2
