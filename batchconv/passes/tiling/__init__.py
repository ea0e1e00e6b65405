"""Spatial tiling, which trades arithmetic for a smaller arena."""
