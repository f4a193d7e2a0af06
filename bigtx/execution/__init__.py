"""Where tasks run: executors, the shuffle, checkpoints, memory limits and progress."""
