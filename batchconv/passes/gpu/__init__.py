"""The lowerings that only `target="gpu"` uses."""
