"""Read-only graph analyses that rules and passes query."""
