# Trains a chat model on your own task with LoRA and GRPO, on one GPU:
#   accelerate launch ppo_train.py --config configs/lora-one-gpu.yaml --task my_task.py
# These values are a starting point. They have been run only on a CPU, with a tiny random model of this architecture.
# If you run out of memory, add --load_in_4bit, or lower --pack_tokens and --cache_tokens.
model_name_or_path: Qwen/Qwen3-1.7B
dialect: chat
chat_template_kwargs: {enable_thinking: false}
max_new_tokens: 256
max_length: 4096

gradient_checkpointing: true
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
save_steps: 20
