"""Tic-tac-toe by self-play. Held-out games are against a random player."""

from text_env_tools import pettingzoo_task

task = pettingzoo_task("classic/tictactoe-v3")
