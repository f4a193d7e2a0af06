"""Helpers that know nothing of transactions: storage, arrays, hashing, compilation and serialization."""
