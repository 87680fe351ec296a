"""Gymnasium's Taxi. A model from scratch learns it in a few minutes, with default settings."""

from text_env_tools import gymnasium_task

task = gymnasium_task("Taxi-v4")
