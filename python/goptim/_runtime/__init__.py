"""The native library, and what it needs to know of torch."""
