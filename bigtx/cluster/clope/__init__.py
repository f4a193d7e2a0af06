"""CLOPE (Yang, Guan and You, 2002). Start with `passes.py`, which has the algorithm."""
