"""float64, for which LiteRT has almost no kernels. Only models that contain float64 import this package."""
