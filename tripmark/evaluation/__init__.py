"""Measuring a trained editor: test conditions, per-image tables, and metrics with intervals."""
