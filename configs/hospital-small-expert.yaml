# Trains a small model from scratch on the small hospital task, on a CPU. SFT on the `expert` policy teaches it every
# look-up, and GRPO then improves its quantities:
#   text-env scratch --config configs/hospital-small-expert.yaml --vocabulary 4096
#   text-env train --config configs/hospital-small-expert.yaml
task: hospital
task_args: {size: small}
dialect: request_call
model_name_or_path: ./models/hospital-small-expert
use_peft: false
max_new_tokens: 48
max_length: 768
# The model is unsure of each quantity, and at a temperature of 1 its unlikely digits cost reward.
temperature: 0.5

warm_start: expert
warm_start_episodes: 14000
warm_start_batch_size: 2
warm_start_learning_rate: 2.0e-3

algorithm: grpo
num_generations: 8
max_steps: 32
batch_size: 64
mini_batch_size: 16
learning_rate: 1.0e-4
lr_scheduler_type: linear
rollout_batch_size: 64
pack_tokens: 2048
