"""A server on a thread of the test's process."""

from contextlib import closing, contextmanager
from threading import Thread

from tests import chat, tiny
from text_env import Task
from text_env.config.settings import PlaySettings
from text_env.dialects.templates.native import schema_of
from text_env.engines.engine import SamplingParams
from text_env.engines.local import LocalEngine
from text_env.inference.serving import ModelServer
from text_env.inference.stored import WordedTask
from text_env.models.policy import Policy
from text_env.rollout.players.model import ModelPlayer
from text_env.rollout.runner import Runner
from text_env.server.http import Server
from text_env.tasks.programs import LLM


def double(number: int) -> int:
    """Double it."""
    return 2 * number


TASK = Task(
    tools=[double],
    data=[{"question": f"Double {n}.", "answer": 2 * n} for n in (4, 5)],
    instructions="Use the tool.",
)
SCHEMA = schema_of(TASK.shared_tools["double"])


@contextmanager
def serving(environment, task, max_bytes=10_000):
    model = ModelServer(environment, task, max_batch=4)
    (thread := Thread(target=model.run)).start()
    try:
        with closing(Server(lambda key: model.submit, "mine", "127.0.0.1", 0, max_bytes)) as server:
            yield LLM(server.url, "none", "mine")
    finally:
        model.stop()
        thread.join()


def served(player, dialect="chat", task=TASK):
    task = WordedTask(task.wording, ())
    return serving(Runner.from_settings(task, PlaySettings.from_flat({"dialect": dialect}), player), task)


def random_player(family="qwen2_5", max_new_tokens=200):
    """A model with random weights writes only what a constraint makes it write."""
    tokenizer = chat.tokenizer(family)
    engine = LocalEngine(Policy(tiny.model("llama", len(tokenizer), max_position_embeddings=4096)))
    return ModelPlayer(engine, tokenizer, SamplingParams(), max_new_tokens, [tokenizer.eos_token_id])
