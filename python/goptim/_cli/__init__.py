"""The commands of `python -m goptim`."""
