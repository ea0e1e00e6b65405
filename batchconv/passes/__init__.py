"""Graph transformations: the rewriter, its rules, and whole-model passes. `batchconv.pipeline` orders them."""
