"""A parameter's state: its slots, their formats, and checkpoints."""
