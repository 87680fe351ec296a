# A model from scratch learns the form of a forecast from `guess`, and its skill from real outcomes, on a CPU:
#   text-env scratch --config configs/forecast-sars.yaml
#   text-env train --config configs/forecast-sars.yaml
task: forecast
task_args: {source: sars}
model_name_or_path: ./models/forecast
use_peft: false
max_turns: 3
max_new_tokens: 16

warm_start: guess
warm_start_episodes: 1600
warm_start_learning_rate: 2.0e-3

algorithm: grpo
num_generations: 8
max_steps: 300
batch_size: 256
mini_batch_size: 64
learning_rate: 1.5e-4
# Without this the model settles on one number before it has learnt to read the indices.
kl_coef: 0.1
lr_scheduler_type: linear
rollout_batch_size: 64
pack_tokens: 512
