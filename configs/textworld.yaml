# Trains a chat model with PPO on TextWorld games of 2 rooms, 3 objects and 4 steps. It needs the `textworld` extra.
#   text-env train --config configs/textworld.yaml
# These values are a starting point. They have been run only for one small step, with another model, on a CPU.
task: textworld
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dialect: chat
temperature: 0.7
max_new_tokens: 48
lora_r: 16
lora_alpha: 32

warm_start: walkthrough
warm_start_episodes: 60

batch_size: 64
mini_batch_size: 32
learning_rate: 2.0e-5
max_steps: 100
rollout_batch_size: 64
pack_tokens: 4096
eval_steps: 10
