"""text-env's side of `ppo_step`."""

import json
import sys

from text_env.settings import Settings, resolve
from text_env.training.building import build_trainer

_FIGURES = {
    "rollout": "time/rollout",
    "update": "time/update",
    "tokens": "tokens/model",
    "reward": "reward/mean",
}

if __name__ == "__main__":
    task, settings = resolve(Settings, json.loads(sys.argv[1])["settings"])
    trainer = build_trainer(task, settings)
    steps = [trainer.step()[1] for _ in range(settings.max_steps)]
    print(json.dumps([{name: step[key] for name, key in _FIGURES.items()} for step in steps]))
