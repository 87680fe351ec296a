# Trains a small model from scratch on the small hospital task, on a CPU. SFT teaches it the `naive` policy, and PPO
# then improves on that policy:
#   text-env scratch --config configs/hospital-small.yaml --quantities 200 --width 64 --layers 2
#   text-env train --config configs/hospital-small.yaml
task: hospital
task_args: {size: small}
dialect: request_call
model_name_or_path: ./models/hospital-small
# With this tokenizer, one context of `naive` takes about 100 tokens. These limits stop a model that writes too much.
max_new_tokens: 32
max_length: 384
temperature: 0.7

warm_start: naive
warm_start_episodes: 1600
warm_start_batch_size: 4
warm_start_learning_rate: 3.0e-3

# The context shows neither the true need nor the stock. So episodes of one problem are a better baseline than the
# critic, whose gradient would mostly disturb the model.
turn_lam: 1.0
episodes_per_problem: 4
vf_coef: 0.01
max_steps: 240
batch_size: 64
mini_batch_turns: 320
ppo_epochs: 1
learning_rate: 7.0e-4
warmup_steps: 4
lr_scheduler_type: linear
rollout_batch_size: 256
pack_tokens: 2048
