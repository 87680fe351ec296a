import pytest

import text_env
from benchmarks import trl_oracle


@pytest.fixture
def tokenizer():
    return trl_oracle.tokenizer()


@pytest.fixture
def model():
    """A tiny GPT-2 with dropout and a value head, which calls the tool `twice` when greedy."""
    return trl_oracle.model(text_env)


@pytest.fixture
def trainer_of(tokenizer):
    def make(model, *, optimizer=None, **options):
        config = text_env.PPOConfig(**{"batch_size": 2, "mini_batch_size": 2, "ppo_epochs": 1} | options)
        return text_env.PPOTrainer(config, model, None, tokenizer, optimizer=optimizer)

    return make
