"""`text-env eval`."""

import json
from collections.abc import Sequence

from ..config.settings import EvalSettings
from ..config.yaml_file import read_yaml
from ..console.display import Display
from ..console.evaluation import show_evaluation, sum_notice
from ..evaluation.evaluate import evaluate_player
from .flags import Parser
from .streams import stdout_to_stderr


def run(arguments: Sequence[str], description: str) -> None:
    parser = Parser("eval", description)
    parser.add_argument(
        "--run", metavar="DIR", help="A run, checkpoint or export. Its task, settings and split are used."
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings, as for train.")
    parser.add_argument("--policy", metavar="NAME", help="One of the task's scripted policies.")
    parser.add_argument(
        "--against", metavar="start|warm|POLICY|DIR", help="A baseline to compare with, on the same problems."
    )
    parser.add_argument(
        "--episodes", "--eval_episodes", dest="eval_episodes", metavar="N", help="Episodes to play. [200]"
    )
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    parser.add_argument(
        "--model_name_or_path", metavar="MODEL", help="A model on the Hugging Face hub, or a folder."
    )
    parser.add_common(EvalSettings, "task", "task_args", "output_dir", "seed", "trials")
    parser.add_groups(EvalSettings)
    flags = parser.parse(arguments)
    folder, policy, against, as_json = (flags.pop(key, None) for key in ("run", "policy", "against", "json"))
    recipe = read_yaml(flags.pop("config")) if "config" in flags else {}
    with stdout_to_stderr():  # A task's own output must not be mixed with the JSON.
        result = evaluate_player(flags, folder, policy, against, Display(stderr=True), recipe)
    if as_json:
        if notice := sum_notice(result["components"]):
            Display(stderr=True).say(notice, "dim")
        print(json.dumps(result))
    else:
        show_evaluation(Display(), result)
