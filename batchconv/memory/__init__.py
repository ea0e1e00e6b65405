"""The arena of TFLite Micro: operator order, tensor offsets and total size."""
