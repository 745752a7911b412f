"""What the `tripmark` command does with a user's own files. `tripmark.api` gathers it."""
