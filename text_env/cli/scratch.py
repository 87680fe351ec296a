"""`text-env scratch`."""

from collections.abc import Sequence

from ..config.layers import absolute
from ..config.settings import PlaySettings
from ..config.yaml_file import read_yaml
from ..console.display import Display
from ..errors import TextEnvError
from ..runs.writer import check_free
from ..tasks.defaults import resolve
from .flags import Parser

# Each has a default, another for a task that only decides, a minimum and a description.
_SHAPE = {
    "width": (96, 64, 32, "The hidden size. It must be a multiple of 32."),
    "layers": (3, 2, 1, "The number of transformer layers."),
    "vocabulary": (1024, 2048, 257, "The maximum vocabulary size, including the byte tokens."),
}
_MAX_QUANTITIES = 10_000


def run(arguments: Sequence[str], description: str) -> None:
    parser = Parser("scratch", description)
    parser.add_argument("--output_dir", metavar="DIR", help="The folder to save the model in.")
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A YAML file of settings. If its model_name_or_path is ./DIR, the model is saved there.",
    )
    for name, (default, for_decisions, _, text) in _SHAPE.items():
        text = f"{text} [{default}, or {for_decisions} if every turn is a constrained call]"
        parser.add_argument(f"--{name}", type=int, metavar="N", help=text)
    parser.add_argument(
        "--quantities",
        type=int,
        metavar="N",
        help="Add a token for each whole number below N, so that RL can explore amounts near those that the "
        "model writes. It then copies numbers only roughly.",
    )
    parser.add_common(PlaySettings, "task", "task_args", "dialect", "seed")
    flags = parser.parse(arguments)
    recipe = read_yaml(flags.pop("config")) if "config" in flags else {}
    # Only a ./ path is used, because a folder with the name of a Hub model would shadow that model.
    model_name = str(recipe.get("model_name_or_path"))
    if not (folder := flags.pop("output_dir", model_name if model_name.startswith("./") else None)):
        raise TextEnvError("Pass --output_dir to say where to save the model.")
    check_free(str(path := absolute(folder)))
    shape = {name: flags.pop(name) for name in _SHAPE if name in flags}
    for name, size in shape.items():
        if size < (minimum := _SHAPE[name][2]):
            raise TextEnvError(f"--{name} must be at least {minimum}.")
    if not 0 <= (quantities := flags.pop("quantities", 0)) <= _MAX_QUANTITIES:
        raise TextEnvError(f"--quantities must be from 0 to {_MAX_QUANTITIES:,}.")
    task, settings = resolve(PlaySettings, recipe, flags)
    shape = {name: row[1] if task.only_decides else row[0] for name, row in _SHAPE.items()} | shape

    from ..training.scratch.model import make_model

    count = make_model(task, settings, path, quantities=quantities, **shape)
    how = "Pass it to train as --model_name_or_path" if task.only_decides else "Train it with --warm_start"
    Display().say(f"{folder} holds an untrained model of {count:,} parameters. {how}.")
