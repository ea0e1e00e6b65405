# Every model of the example zoo, as it is and with float16 weights:
#
#   batchconv run jobs/example.yaml -o out/variants
version: 1
models:
  - source: ../examples/zoo
    variants:
      float32:
      float16: {quantize: float16}
