"""Where the code of a task runs: on a thread or in a process, under a time limit."""
