"""Batch conversion as a library: planning, caching, execution and reports. It prints nothing and handles no signals."""
