"""The steps of `convert` around the pipeline: validating the request, then writing and verifying the output."""
