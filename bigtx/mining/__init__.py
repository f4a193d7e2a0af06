"""Exact mining of frequent and of high-utility itemsets, and association rules."""
