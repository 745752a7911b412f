"""The backdoor: targets, poisoning, losses and the training loop."""
