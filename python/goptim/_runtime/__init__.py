"""The native library, and what it needs to know of torch."""

import os

IMPORTING_PID = os.getpid()
