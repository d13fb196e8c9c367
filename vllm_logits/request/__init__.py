"""Requests for logits: the options that a user writes, the `Spec` they become, and their cost."""
