"""Running a task's code, on a thread or in a process, and handling what it returns or raises."""
