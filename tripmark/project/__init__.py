"""A project: its settings, presets, paths and outputs, and what each stage depends on."""
