import gc
import os

import pytest
import torch
from hypothesis import settings
from transformers import AutoTokenizer

from tests import tiny
from tests.server import FakeServer
from text_env.evaluation.checks import splits

# A core each, or every worker would start a thread for every core, and all would wait on each other.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
    torch.set_num_threads(1)

gc.set_threshold(50_000)  # With torch and transformers loaded, the default collects far too often.


settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # A full collection would take a second to visit the imported libraries.


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """A folder with a random model whose few tokens spell the toy task's moves."""
    return tiny.save(tmp_path_factory.mktemp("toy"), "llama", tiny.toy_tokenizer(), spread=0.1)


@pytest.fixture(scope="session")
def text_model(tmp_path_factory, gpt2_tokenizer):
    """A folder with a random model that has a real tokenizer, and a window of 256."""
    return tiny.save(tmp_path_factory.mktemp("text"), "gpt2", gpt2_tokenizer)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEXT_ENV_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def server():
    with FakeServer() as running:
        yield running


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def _few_training_problems(monkeypatch):
    """Playing them all, to compare the splits, takes most of a check's time."""
    monkeypatch.setattr(splits, "_TRAINING", 64)
