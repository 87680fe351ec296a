"""Gymnasium's FrozenLake, for the default pretrained model. It gets no warm start and no worked example."""

from text_env_tools import gymnasium_task

task = gymnasium_task(
    "FrozenLake-v1",
    is_slippery=False,
    max_episode_steps=20,
    actions=["left", "down", "right", "up"],
    describe=lambda square: f"row {square // 4}, column {square % 4}",
    instructions="Cross the frozen lake to its far corner, without falling into a hole.",
    # A random walk reaches the goal once in about 70 episodes, so each step needs many.
    defaults={
        "batch_size": 128,
        "rollout_batch_size": 256,
        "batch_turns": 1024,
        "mini_batch_turns": 256,
        "lr_scheduler_type": "linear",
        "max_steps": 20,
    },
)
