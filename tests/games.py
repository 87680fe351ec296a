"""A small simulation with legal calls, and a random model whose tokens are bytes."""

from tests import tiny
from tests.dialects.templates.families import source_of, tokenizer_with
from text_env import Call, Outcome, Simulation, Task, tool

SQUARES = ["a1", "a2", "b1", "centre"]


class Board(Simulation):
    """Each square can be taken once, so the last turn has only one legal call."""

    def start(self, seed):
        self.free, self.best = list(SQUARES), SQUARES[seed % 4]
        return f"Take {self.best} first."

    def legal_calls(self):
        return [Call("take", {"square": square}) for square in self.free]

    @tool
    def take(self, square: str) -> Outcome:
        """Take a free square."""
        reward = len(self.free) * (square == self.best)
        self.free.remove(square)
        return Outcome(f"{len(self.free)} left.", done=not self.free, reward=reward)


DEFAULTS = {"max_steps": 2, "batch_size": 4, "eval_episodes": 0, "use_peft": False, "learning_rate": 2e-3}
DEFAULTS |= {"turn_gamma": None, "num_threads": 1}


def board_task(simulation=Board, **defaults):
    return Task(simulation=simulation, prompt="", defaults=DEFAULTS | {"dialect": "request_call"} | defaults)


task = board_task()


def save_model(folder, architecture="llama", template="qwen2_5"):
    window = {"gpt2": {"n_positions": 2048}, "mamba": {}}.get(architecture, {"max_position_embeddings": 2048})
    return tiny.save(folder, architecture, tokenizer_with(source_of(template)), spread=0.1, **window)
