"""Each module is one table. Its docstring is the title, `run_suite(workspace)` yields the rows, and `COLUMNS`, if it is
defined, replaces the default header.
"""
