# Trains a chat model with GRPO on one of Reasoning Gym's data sets. It needs the `reasoning-gym` extra.
#   text-env train --config configs/reasoning-gym.yaml
# These values are a starting point. They have been run only for one small step, with another model, on a CPU.
task: reasoning_gym
task_args: {dataset: leg_counting}
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dialect: chat
lora_r: 16
lora_alpha: 32

algorithm: grpo
batch_size: 64  # 8 problems, each played 8 times
num_generations: 8
mini_batch_size: 32
learning_rate: 2.0e-5
max_steps: 200
rollout_batch_size: 64
pack_tokens: 4096
eval_steps: 20
