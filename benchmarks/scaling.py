"""How a step's cost grows, and the memory of a very long episode, on tiny models.

What ten times the work requires is ten times the base case less its attention, plus its own attention.
Memory grown is counted from the end of the first tenth of the steps.
"""

import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import psutil
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import scaled_dot_product_attention
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from text_env import Episode, Simulation, Task, Turn
from text_env.config.settings import TrainSettings
from text_env.models.machine import peak_memory
from text_env.tasks.defaults import resolve
from text_env.training.run.setup import build_trainer

_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


class Talk(Simulation):
    """Answers every turn with so many tokens, so that the settings alone decide an episode's length."""

    def __init__(self, reply: int) -> None:
        self.reply = reply

    def start(self, seed: int) -> str:
        self.seed = seed
        return f"w{seed % 900}"

    def after_turn(self, turn: Turn) -> str:
        return "w1 " * (self.reply - 1)

    def finish(self, episode: Episode) -> float:
        return self.seed % 2


def word_tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def measure(vocabulary: int, reply: int, **settings: Any) -> dict[str, float]:
    """In a process of its own, for the sake of the peak."""
    config = LlamaConfig.from_dict(
        _SHAPE | {"vocab_size": vocabulary, "max_position_embeddings": 2**15, "eos_token_id": None}
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
        word_tokenizer(vocabulary).save_pretrained(folder)
        task = Task(simulation=partial(Talk, reply), prompt="")
        layer = {"task": task, "model_name_or_path": folder, "use_peft": False, "max_tool_response": 10**6}
        trainer, _ = build_trainer(*resolve(TrainSettings, layer, settings))
        started, sizes = time.perf_counter(), []
        for _ in range(settings["max_steps"]):
            line = trainer.step()[1]
            sizes.append(psutil.Process().memory_info().rss)
    figures = {
        "seconds": time.perf_counter() - started,
        "peak": peak_memory() / 1e9,
        "tokens": line["tokens/total"],
    }
    if settings["max_steps"] > 1:
        figures["attention"] = sum(attention_alone(reply, **settings) for _ in range(settings["max_steps"]))
    return figures | {"gap": line["replay_gap"], "grown": (sizes[-1] - sizes[len(sizes) // 10]) / 1e6}


def attention_alone(reply: int, max_new_tokens: int, max_turns: int, batch_size: int, **_: Any) -> float:
    """The seconds of a step's attention, by torch's kernel on equal rows, with no cache to keep."""
    heads, turn = _SHAPE["num_attention_heads"], reply + max_new_tokens
    layers = torch.randn(
        _SHAPE["num_hidden_layers"], 3, batch_size, heads, turn * max_turns, _SHAPE["hidden_size"] // heads
    )
    passes = [(end - reply - 1, end) for end in range(turn + 1, turn * max_turns, turn)]
    passes += [(at, at + 1) for at in range(turn * max_turns) if 0 < at % turn < max_new_tokens]
    started = time.perf_counter()
    for start, stop in sorted(passes):
        for queries, keys, values in layers:
            scaled_dot_product_attention(queries[:, :, start:stop], keys[:, :, :stop], values[:, :, :stop])
    for layer in layers:
        queries, keys, values = (tensor.clone().requires_grad_() for tensor in layer)
        torch.autograd.backward(scaled_dot_product_attention(queries, keys, values, is_causal=True).sum())
    return time.perf_counter() - started


def main() -> None:
    base = {
        "vocabulary": 1000,
        "reply": 24,
        "max_new_tokens": 8,
        "max_turns": 4,
        "batch_size": 16,
        "max_steps": 10,
    }
    long = {
        "vocabulary": 250_000,
        "reply": 1900,
        "max_new_tokens": 100,
        "max_turns": 10,
        "batch_size": 1,
        "max_steps": 1,
    }
    cases = {
        "base": base,
        "10 times the turns": base | {"max_turns": 40},
        "10 times the batch": base | {"batch_size": 160},
        "10 times the steps": base | {"max_steps": 100},
        "long, fast path": long,
        "long, padded path": long | {"fast_path": False},
    }
    print("case                 tokens  seconds  required  peak GB  MB grown  replay_gap")
    besides_attention = 0.0
    for name, settings in cases.items():
        if name == "base" or any(word in name for word in sys.argv[1:] or [""]):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                figures = pool.submit(partial(measure, **settings)).result()
            besides_attention = besides_attention or figures["seconds"] - figures["attention"]
            required = f"{10 * besides_attention + figures['attention']:.1f}" if "10 times" in name else ""
            form = "{:19} {tokens:7.0f} {seconds:8.1f} {:>9} {peak:8.2f} {grown:+9.0f} {gap:11.0e}"
            print(form.format(name, required, **figures), flush=True)


if __name__ == "__main__":
    main()
