"""The result directory: its tables, model and summary, and privacy and erasure."""
