# Trains a Qwen3.5 model on the full-size hospital task with QLoRA and GRPO, on one GPU. It needs bitsandbytes.
#   accelerate launch ppo_train.py --config configs/hospital-qwen3.5.yaml
# This config has been run only on a CPU, with a tiny random model of this architecture. See docs/hospital.md.
task: hospital
model_name_or_path: Qwen/Qwen3.5-4B
dialect: chat
chat_template_kwargs: {enable_thinking: true}
thinking_token_budget: 384
max_new_tokens: 2560
max_length: 16384
task_args: {turns_per_round: 12}

load_in_4bit: true
gradient_checkpointing: true
lora_r: 16
lora_alpha: 32

algorithm: grpo
batch_size: 32  # 8 problems, each played 4 times
num_generations: 4
mini_batch_size: 16
temperature: 0.7
top_p: 0.8
top_k: 20
learning_rate: 2.0e-5
max_steps: 200
save_steps: 10
eval_episodes: 32
cache_tokens: 131072
pack_tokens: 8192
