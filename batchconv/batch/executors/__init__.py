"""Task scheduling and execution, in local worker processes or on a Ray cluster."""
