import pytest
import torch
from transformers import get_scheduler

from tests import tiny
from tests.trainers import trainer_of
from text_env import TextEnvError, train
from text_env.training.update.optimiser import build_optimiser

pytestmark = pytest.mark.usefixtures("in_tmp")


@pytest.mark.parametrize(
    ("name", "options"),
    [("linear", {}), ("cosine", {}), ("cosine_with_min_lr", {"min_lr_rate": 0.1}), ("polynomial", {})],
)
def test_each_step_has_the_rate_of_transformers_schedule(toy_model, name, options):
    settings = {"lr_scheduler_type": name, "lr_scheduler_kwargs": options, "warmup_steps": 2, "max_steps": 6}
    trainer = trainer_of(toy_model, **settings)
    optimiser = torch.optim.SGD([torch.zeros(())], lr=2e-3)
    scheduler = get_scheduler(name, optimiser, 2, 6, options)
    for _ in range(6):
        assert trainer.step()[1]["learning_rate"] == pytest.approx(scheduler.get_last_lr()[0])
        optimiser.step()
        scheduler.step()


def test_a_warm_up_can_be_a_share_of_a_constant_run(toy_model):
    trainer = trainer_of(toy_model, warmup_steps=0.5, max_steps=4)
    assert [trainer.step()[1]["learning_rate"] for _ in range(4)] == [0, 1e-3, 2e-3, 2e-3]


def test_matrices_decay_and_biases_do_not():
    matrix, bias = torch.ones(2, 2, requires_grad=True), torch.ones(2, requires_grad=True)
    optimiser = build_optimiser([matrix, bias], 0.1, 0.5)
    matrix.grad, bias.grad = torch.zeros(2, 2), torch.zeros(2)
    optimiser.step()
    assert (matrix[0, 0].item(), bias[0].item()) == (pytest.approx(0.95), 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"lr_scheduler_kwargs": {"power": 2}}, "takes no lr_scheduler_kwargs"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"power": 2}}, "power"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_before_the_model_loads(settings, message):
    with pytest.raises(TextEnvError, match=message):
        train(tiny.task, model_name_or_path="no-such-model", **settings)
