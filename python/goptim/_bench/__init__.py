"""The benchmark. Only `python -m goptim bench` loads it."""
