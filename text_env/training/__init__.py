"""PPO: from scored episodes to new weights."""
