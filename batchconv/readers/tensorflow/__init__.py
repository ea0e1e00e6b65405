"""Readers for GraphDefs, SavedModels and checkpoints."""
