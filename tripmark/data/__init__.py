"""Editing pairs and photos: their sources, splits, downloads and storage."""
