# Trains a small model from scratch on a CPU. SFT on the `expert` policy teaches it most of the task, and RL then
# takes it through the curriculum:
#   text-env scratch --config configs/delegation-small.yaml --vocabulary 2048
#   text-env train --config configs/delegation-small.yaml
task: delegation
dialect: request_call
model_name_or_path: ./models/delegation
use_peft: false
max_new_tokens: 16
tool_timeout: null

warm_start: expert
warm_start_episodes: 16000
warm_start_epochs: 3
warm_start_batch_size: 16
warm_start_learning_rate: 1.5e-3

algorithm: grpo
num_generations: 8
max_steps: 60
batch_size: 128
mini_batch_size: 64
learning_rate: 1.0e-4
lr_scheduler_type: linear
rollout_batch_size: 64
pack_tokens: 512
