"""Transactions as partitioned Parquet with an item dictionary."""
