import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# With oneDNN, a convolution whose result should be empty returns its input, so it is not a valid oracle.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
