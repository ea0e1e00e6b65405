"""Importers for TensorFlow ops, by family. Each module registers its importers and is loaded lazily, on op lookup."""
