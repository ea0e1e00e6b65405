"""Process-level utilities that are independent of the IR."""
