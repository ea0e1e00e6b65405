"""`tf.compat.v1.lite.constants`."""

FLOAT, FLOAT16, STRING = "float32", "float16", "string"
INT8, INT16, INT32, INT64, QUANTIZED_UINT8 = "int8", "int16", "int32", "int64", "uint8"
TENSORFLOW_GRAPHDEF, TFLITE, GRAPHVIZ_DOT = 1, 2, 3
