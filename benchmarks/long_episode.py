"""One full-size hospital episode of 8 contexts through rollout and update, on SmolLM2-135M-Instruct."""

import argparse

from text_env.config.settings import TrainSettings
from text_env.tasks.defaults import resolve
from text_env.training.run.setup import build_trainer

# The model seldom makes a call, so each round is closed by force, after 3 turns.
SETTINGS = {
    "task": "hospital",
    "task_args": {"turns_per_round": 3},
    "max_new_tokens": 48,
    "batch_size": 2,
    "mini_batch_size": 2,
    "pack_tokens": 2048,
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    trainer, _ = build_trainer(*resolve(TrainSettings, SETTINGS))
    for _ in range(2):  # the second with an adapter that has moved
        episodes, metrics = trainer.step()
        shown = "replay_gap", "grad_norm", "tokens/total", "tokens/model", "time/rollout", "time/update"
        print(
            f"contexts {[len(episode.histories) for episode in episodes]}",
            {key: metrics[key] for key in shown},
        )


if __name__ == "__main__":
    main()
