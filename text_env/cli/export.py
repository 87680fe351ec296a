"""`text-env export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config.settings import PlaySettings
from ..console.display import Display
from .flags import Parser

_SWITCH: dict[str, Any] = {"nargs": "?", "const": "true", "type": str.lower, "choices": ["true", "false"]}


def run(arguments: Sequence[str], description: str) -> None:
    parser = Parser("export", description, "RUN OUT")
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder, or one of its checkpoints.")
    parser.add_argument("out", type=Path, metavar="OUT", help="The new folder to write the model to.")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16"],
        help="The weights' type. auto is the base model's. [auto]",
    )
    parser.add_argument("--push_to_hub", **_SWITCH, help="Upload the folder to the Hugging Face hub. [false]")
    parser.add_argument(
        "--hub_model_id", metavar="NAME", help="The repository. By default, the folder's name."
    )
    parser.add_argument("--hub_private_repo", **_SWITCH, help="Keep the repository private. [true]")
    parser.add_common(PlaySettings, "base_model", "trust_remote_code")
    flags = parser.parse(arguments)
    flags["trust_remote_code"] = PlaySettings.from_flat(
        {"trust_remote_code": flags.get("trust_remote_code", False)}
    ).model.trust_remote_code
    flags |= {name: flags[name] == "true" for name in flags.keys() & {"push_to_hub", "hub_private_repo"}}

    from ..inference.export import export

    export(**flags)
    uploaded = ", which is also on the hub" if flags.get("push_to_hub") else ""
    Display().say(f"{flags['out']} holds the model{uploaded}. Its README.md shows how to serve or load it.")
