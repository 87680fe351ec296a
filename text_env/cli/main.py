"""Chooses the subcommand, and turns a user's mistake into one message."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import EntryPoints, entry_points, version

from ..errors import Terminated, TextEnvError, unknown
from ..models.distributed.processes import launched
from ..models.threads import choose_wait_policy

_COMMANDS = {
    "train": "Train a model on a task with PPO or GRPO.",
    "eval": "Score a run, a model, an endpoint or a scripted policy on held-out problems.",
    "check": "Find bugs and reward hacks in a task before a long run.",
    "play": "Play an episode yourself, in the terminal.",
    "replay": "Replay a run's stored tool calls against fresh simulations.",
    "export": "Save a run's model with a model card. Any adapter is merged in.",
    "serve": "Serve a model through an OpenAI-compatible API.",
    "tasks": "List the registered tasks.",
    "scratch": "Make a small untrained model, with a tokenizer fitted to a task.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can write characters that a Windows pipe's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The warnings of transformers would hide our messages. A user can set the variable to see them.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stdout.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        if command in ("-h", "--help"):
            print("usage: text-env COMMAND [flags]\n\nTrain language models to use tools and simulations.\n")
            extra = {entry.name: (entry.load().__doc__ or "").partition("\n")[0] for entry in _plug_ins()}
            print("\n".join(f"  {name:<9}{summary}" for name, summary in (_COMMANDS | extra).items()))
        elif command == "--version":
            print(version("text-env"))
        elif command != "train" and launched() > 1:
            raise TextEnvError("Only train runs in several processes. Start this command without a launcher.")
        elif command in _COMMANDS:
            choose_wait_policy()
            return import_module(f".{command}", __package__).run(rest, _COMMANDS[command]) or 0
        elif command in (plug_ins := _plug_ins()).names:
            plug_ins[command].load()(rest)
        else:
            raise unknown("command", command, [*_COMMANDS, *plug_ins.names])
    except TextEnvError as error:
        from ..formatting import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        with suppress(OSError):  # After SIGHUP, there is no terminal.
            print("Interrupted.", file=sys.stderr)
        return 128 + int(interrupt.args[0]) if isinstance(interrupt, Terminated) else 130
    return 0


def _plug_ins() -> EntryPoints:
    """Return the plug-in commands. Each takes the arguments, and its docstring's first line is its help."""
    return entry_points(group="text_env.commands")
