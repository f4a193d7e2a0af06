"""Reads input: `discovery` lists the files, `planning` divides them into splits, and `records` parses each split."""
