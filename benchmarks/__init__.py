"""tripmark's own code paths, timed beside the authors' recipe on stock diffusers."""
