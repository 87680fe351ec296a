# Trains a small model from scratch on the full hospital task, on a CPU. SFT teaches it the `fixed` policy, which looks
# nothing up, and passes `naive`. The model then explores too little for GRPO to add anything:
#   text-env scratch --config configs/hospital-full.yaml --vocabulary 4096
#   text-env train --config configs/hospital-full.yaml
task: hospital
dialect: request_call
model_name_or_path: ./models/hospital-full
use_peft: false
max_new_tokens: 160
max_length: 512
# One wrong token spoils a whole plan.
temperature: 0.5

warm_start: fixed
warm_start_episodes: 200
warm_start_epochs: 4
warm_start_batch_size: 1
warm_start_learning_rate: 2.0e-3

algorithm: grpo
num_generations: 8
max_steps: 6
batch_size: 32
mini_batch_size: 16
learning_rate: 1.0e-4
lr_scheduler_type: linear
rollout_batch_size: 100
pack_tokens: 2048
eval_episodes: 100
