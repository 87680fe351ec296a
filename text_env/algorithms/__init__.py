"""PPO and GRPO: how episodes become advantages, and how a minibatch becomes a loss."""
