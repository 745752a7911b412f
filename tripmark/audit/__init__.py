"""Attacks that remove, copy or detect the trigger. See docs/audit.md."""
