"""Editors: one interface, a module for each family, and speed applied from outside."""
