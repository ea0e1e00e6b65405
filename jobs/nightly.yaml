# A team's nightly zoo. Put it beside the models: paths are relative to this file, on a disk or in a bucket.
version: 1

defaults:
  target_runtime: 2.14 # the oldest runtime in a deployed app
  timeout: 600

models:
  # Every model under a directory.
  - source: exports
    exclude: ["**/scratch"]

  # An entry for one model removes it from the directory entry above.
  - source: exports/detector/frozen.pb
    name: detector
    inputs: [image]
    outputs: [boxes, scores]
    input_shapes: {image: [1, 320, 320, 3]}
    variants:
      float: {recorded: recordings/detector.npz}
      int8: {quantize: int8, calibration: calibration/detector.npz}

  # A pattern. `name` is the prefix of each model's name.
  - source: "keras/*.h5"
    name: legacy
    quantize: dynamic

  # An expected failure. A failure without this text fails the run.
  - source: exports/tokenizer
    expect_failure: StringSplit
