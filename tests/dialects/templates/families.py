"""trl's copies of real chat templates, on a vocabulary of bytes with each template's control tokens."""

import re
from functools import cache
from importlib.resources import files

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.scripts import play_problems, scripted
from text_env.records.episode import Problem

_CONTROL = re.compile(
    r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|｜DSML｜|\[/?(?:INST|THINK|ARGS|TOOL_\w+)\]|<(?:start|end)_of_turn>"  # noqa: RUF001
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls|assistant)>"
)


def source_of(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text("utf-8")


@cache
def tokenizer_with(source):
    """The control tokens are added but not special, which is the harder case for keeping data as text."""
    backend = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>")
    tokenizer.add_tokens(sorted(set(_CONTROL.findall(source))))
    tokenizer.chat_template = source
    return tokenizer


def play(task, moves, tokenizer, **settings):
    """One episode of a list of moves. If the last is not an answer, the answer is "Done."."""

    def policy(_opening):
        for move in moves:  # noqa: UP028  (a list's iterator cannot be sent results)
            yield move
        return "Done."

    player = scripted(policy, tokenizer, eos_ids=[tokenizer.eos_token_id])
    settings = {"dialect": "chat", "tool_timeout": None} | settings
    return play_problems(task, player, [Problem("train", 0)], **settings)[0]
