"""Watermarks: one interface, one trainer, a module for each method, and keys."""
