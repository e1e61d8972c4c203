"""Rules written in Python: records their operations, and describes them to the step."""
