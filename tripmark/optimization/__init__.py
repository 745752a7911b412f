"""Optimizations that are applied to an eager editor from outside. Start at `optimize.py`."""
