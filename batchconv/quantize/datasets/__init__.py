"""Readers of calibration data: arrays, directories, CSV and TFRecord files. Samples are read on demand."""
