"""The stages of `tripmark audit`."""
