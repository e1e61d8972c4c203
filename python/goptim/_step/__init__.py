"""One step: each parameter's route, and the ways to take it."""
