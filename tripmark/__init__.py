"""Invisible watermark triggers for image editors (arXiv 2506.04879)."""
