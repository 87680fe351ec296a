"""`text-env train`, which `ppo_train.py` also runs."""

from collections.abc import Sequence

from ..config.settings import TrainSettings
from ..training.run.train import train
from .flags import Parser

_COMMON = (
    *("task", "task_args", "model_name_or_path", "dialect", "algorithm", "max_steps", "batch_size"),
    *("learning_rate", "warm_start", "output_dir", "resume_from_checkpoint", "seed"),
)


def run(arguments: Sequence[str], description: str) -> None:
    order = "The order of priority is: flags, the YAML file, the task's defaults, the defaults in brackets."
    parser = Parser("train", f"{description} {order}")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings, named like the flags.")
    parser.add_common(TrainSettings, *_COMMON)
    parser.add_groups(TrainSettings)
    train(**parser.parse(arguments))
