"""`text-env serve`."""

import os
import secrets
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ..config.settings import PlaySettings
from ..console.display import Display
from ..errors import TextEnvError
from ..training.signals import Postponed, interruption
from .flags import Parser

KEY_VARIABLE = "TEXT_ENV_API_KEY"
_SETTINGS = (
    *("temperature", "top_k", "top_p", "max_new_tokens", "max_length", "rollout_batch_size", "cache_tokens"),
    *("device", "dtype", "num_threads", "base_model", "trust_remote_code", "dialect", "chat_template_kwargs"),
    "picture_size",
)


def run(arguments: Sequence[str], description: str) -> None:
    parser = Parser(
        "serve", f"{description} Settings default to the run's. Set a key in {KEY_VARIABLE}.", "MODEL"
    )
    parser.add_argument("model", metavar="MODEL", help="A run, a checkpoint, an export or any other model.")
    parser.add_argument("--host", help="The address to listen on. [127.0.0.1]")
    parser.add_argument("--port", type=int, metavar="N", help="The port. 0 chooses a free one. [8000]")
    parser.add_argument("--max_request_mb", type=float, metavar="NUMBER", help="The largest request. [4]")
    parser.add_argument("--task_name", metavar="NAME", help="Which task of a mix gives the prompt.")
    parser.add_common(PlaySettings, *_SETTINGS)
    flags = parser.parse(arguments)
    source, host, port = flags.pop("model"), flags.pop("host", "127.0.0.1"), flags.pop("port", 8000)
    if not 0 < (megabytes := flags.pop("max_request_mb", 4)) <= 1000:
        raise TextEnvError("--max_request_mb must be above 0, and at most 1000.")

    from ..inference.stored import StoredTask
    from ..server.http import Server, is_loopback
    from ..server.jobs import Submit

    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key and not is_loopback(host):
        raise TextEnvError(f"Other machines could reach {host}, so set an API key in {KEY_VARIABLE} first.")
    stored = StoredTask.of_model(source, flags.pop("task_name", None))
    runner, task, settings = stored.load((), flags)

    from ..inference.serving import ModelServer

    model = ModelServer(runner, task, settings.rollout.rollout_batch_size)

    def authorise(given: str) -> Submit | None:
        return model.submit if not key or secrets.compare_digest(given.encode(), key.encode()) else None

    # The model takes the GIL back after every operation. By default, a thread that reads a large request
    # would make it wait 5 ms each time.
    sys.setswitchinterval(1e-4)
    name = Path(source).expanduser().resolve().name
    signal = Postponed(model.stop)
    with signal.active(), closing(Server(authorise, name, host, port, int(megabytes * 10**6))) as server:
        Display().say(f"Serving {name} at {server.url} {'with' if key else 'without'} an API key.")
        model.run()
    raise interruption(signal.number)
