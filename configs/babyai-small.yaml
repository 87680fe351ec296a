# Trains a small model from scratch on BabyAI's GoToLocal level, on a CPU. It needs the `babyai` extra. SFT on the
# `novice` policy, which takes three of four steps at random, comes before RL. docs/measurements.md has its result.
#   text-env scratch --config configs/babyai-small.yaml
#   text-env train --config configs/babyai-small.yaml
task: babyai
dialect: request_call
model_name_or_path: ./models/babyai
use_peft: false
max_new_tokens: 8
constrain: off
turn_gamma: null
tool_timeout: null

warm_start: novice
warm_start_episodes: 4000
warm_start_learning_rate: 2.0e-3

max_steps: 150
batch_size: 64
mini_batch_size: 16
learning_rate: 3.0e-4
lr_scheduler_type: linear
rollout_batch_size: 64
pack_tokens: 1024
