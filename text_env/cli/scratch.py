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

_SHAPE = {
    "width": (96, 32, "The hidden size. It must be a multiple of 32."),
    "layers": (3, 1, "The number of transformer layers."),
    "vocabulary": (1024, 257, "The maximum vocabulary size, including the byte tokens."),
}


def run(arguments: Sequence[str], description: str) -> None:
    parser = Parser("scratch", description)
    parser.add_argument("--output_dir", metavar="DIR", help="The folder to save the model in.")
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A YAML file of settings. If its model_name_or_path is ./DIR, the model is saved there.",
    )
    for name, (default, _, text) in _SHAPE.items():
        parser.add_argument(f"--{name}", type=int, metavar="N", help=f"{text} [{default}]")
    parser.add_common(PlaySettings, "task", "task_args", "dialect", "seed")
    flags = parser.parse(arguments)
    recipe = read_yaml(flags.pop("config")) if "config" in flags else {}
    # Only a ./ path is used, because a folder with the name of a Hub model would shadow that model.
    model_name = str(recipe.get("model_name_or_path"))
    if not (folder := flags.pop("output_dir", model_name if model_name.startswith("./") else None)):
        raise TextEnvError("Pass --output_dir to say where to save the model.")
    check_free(str(path := absolute(folder)))
    shape = {name: flags.pop(name, default) for name, (default, _, _) in _SHAPE.items()}
    for name, (_, minimum, _) in _SHAPE.items():
        if shape[name] < minimum:
            raise TextEnvError(f"--{name} must be at least {minimum}.")
    task, settings = resolve(PlaySettings, recipe, flags)

    from ..training.scratch import make_model

    count = make_model(task, settings, path, **shape)
    Display().say(f"{folder} holds an untrained model of {count:,} parameters. Train it with --warm_start.")
