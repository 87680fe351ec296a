"""`text-env check`: finding a task's faults before a long run."""
