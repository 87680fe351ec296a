"""Candidate methods for long tasks, compared with PPO and GRPO at equal CPU time."""
