"""Migration of a legacy uint8 model to int8, without calibration."""
