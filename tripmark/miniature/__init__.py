"""Pretraining the tiny editors and the tiny CLIP model that the demo profile starts from."""
