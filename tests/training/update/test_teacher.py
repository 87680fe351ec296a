"""On-policy distillation."""

import pytest
import torch
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from tests import chat, tiny
from text_env import Task, TextEnvError, train
from text_env.models import policy as policy_module
from text_env.models.policy import Context, Policy, allowed_tokens
from text_env.training.update.teacher import Teacher
from text_env_visualize.tokens import blocks_of

pytestmark = pytest.mark.usefixtures("in_tmp")
PROMPT = list(range(1, 20))
CONTEXTS = [Context([*PROMPT, 3, 4, 9, 5, 6], [19, 20, 22, 23]), Context([*PROMPT, 7, 8], [19, 20])]


def pair(temperature):
    student, teacher = Policy(tiny.model("llama")), Policy(tiny.model("qwen3", hidden_size=48))
    states = torch.cat(teacher.states_by_context(CONTEXTS, pack_tokens=21))
    return student, teacher, Teacher(teacher, 1.0, temperature, 21), states


@pytest.mark.parametrize("logits_at_once", [80, 2**24])
def test_the_loss_and_its_gradient_are_trls(logits_at_once, monkeypatch):
    monkeypatch.setattr(policy_module, "LOGITS_AT_ONCE", logits_at_once)
    student, teacher, taught, states = pair(0.7)
    ours = taught.divergences(student, student.states(CONTEXTS), states, allowed_tokens(CONTEXTS)).mean()

    def plain(model):
        rows = (model.model(torch.tensor([c.token_ids]))[0][:, [a - 1 for a in c.actions]] for c in CONTEXTS)
        return torch.cat(list(rows), 1)

    models = student.model, teacher.model
    heads = [model.lm_head.weight for model in models]
    theirs, _, _ = _chunked_divergence_loss(
        *map(plain, models), *heads, torch.ones(1, 6), beta=1.0, temperature=0.7
    )
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    gradients = [torch.autograd.grad(loss, list(student.model.parameters())) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_both_models_are_normalised_over_the_allowed_tokens():
    student, teacher, taught, states = pair(1.0)
    hidden = student.states(CONTEXTS)
    own, theirs = (p.head(h)[0, [3, 9]].log_softmax(-1) for p, h in ((student, hidden), (teacher, states)))
    for others in (1, 2), None:
        kls = taught.divergences(student, hidden, states, [(3, 9)] + [others] * 5)
        assert kls[0].item() == pytest.approx((own.exp() * (own - theirs)).sum().item(), abs=1e-6)
        assert torch.autograd.grad(kls.sum(), hidden)[0].isfinite().all()


@pytest.mark.long
def test_a_student_learns_a_tool_task_from_its_teacher_without_the_reward(toy_model):
    class Misleading(tiny.Guess):
        def finish(self, episode):
            episode.metrics["right"] = super().finish(episode)
            return -episode.metrics["right"]

    teacher = train(tiny.task, model=toy_model, max_steps=60, batch_size=32, output_dir="teacher")
    run = train(tiny.toy_task(Misleading), model=toy_model, teacher_model="teacher", max_steps=30)
    assert run.config["algorithm"] == "distill"
    first, *_, last = run.metrics
    assert first["metrics/right"] < 0.3 < 0.8 < min(last["metrics/right"], teacher.metrics[-1]["reward/mean"])
    assert last["kl/teacher"] < first["kl/teacher"] / 5
    assert all("teacher" in t.numbers for b in blocks_of(next(run.episodes("step-000001"))) for t in b.tokens)


@pytest.mark.parametrize("settings", [{}, {"algorithm": "grpo"}, {"algorithm": "ppo", "turn_gamma": 0.9}])
def test_a_teacher_gives_a_gradient_with_any_algorithm_and_no_answers(settings):
    tokenizer = chat.tokenizer("qwen2_5")
    models = {
        "model": tiny.save("student", "llama", tokenizer),
        "teacher_model": tiny.save("t", "qwen3", tokenizer),
    }
    task = Task(data=[{"question": f"Say {n}."} for n in range(9)], reward="none")
    run = train(task, **models, max_steps=1, batch_size=4, max_new_tokens=3, eval_episodes=0, **settings)
    assert min(run.metrics[0]["kl/teacher"], run.metrics[0]["grad_norm"]) > 0.01


def test_a_teacher_with_another_tokenizer_or_a_shorter_context_is_refused(toy_model):
    other = tiny.save("other", "llama", chat.tokenizer("qwen2_5"))
    with pytest.raises(TextEnvError, match=r"another tokenizer.*--warm_start"):
        train(tiny.task, model=toy_model, teacher_model=other)
    short = tiny.save("short", "llama", tiny.toy_tokenizer(), max_position_embeddings=16)
    with pytest.raises(TextEnvError, match="--max_length 16"):
        train(tiny.task, model=toy_model, teacher_model=short)
