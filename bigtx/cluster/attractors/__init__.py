"""k-Attractors: k-medoids for numeric tables, initialized from frequent itemsets. The algorithm is in search.py."""
