import json
import re
from pathlib import Path

import pytest

from text_env.cli.main import main

EXAMPLES = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/tasks.md").read_text("utf-8"), re.S
)


@pytest.mark.parametrize("example", EXAMPLES, ids=["questions", "simulation"])
def test_the_manuals_task_files_train(example, text_model, in_tmp):
    Path("mine.py").write_text(example)
    flags = "--max_steps 1 --batch_size 2 --max_new_tokens 4 --eval_episodes 2 --model_name_or_path"
    assert main(["train", "--task", "mine.py", *flags.split(), text_model]) == 0


@pytest.mark.parametrize(("target", "mean"), [(12, 1), (40, 0)])
def test_the_manuals_policy_fills_the_tank_where_its_turns_allow(target, mean, in_tmp, capsys):
    Path("tank.py").write_text(EXAMPLES[1])
    assert main(f"eval --task tank.py --policy careful --task_args target={target} --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == mean
