"""What is asked: the options that a user writes, the spec that they become, and its cost."""
