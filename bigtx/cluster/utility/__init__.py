"""Utility clustering: groups transactions by the distribution of their utility over items.

The default algorithm is in em.py, and the paper's in agglomerative.py.
"""
