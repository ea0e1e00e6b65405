"""The exception that ends a whole run. The failure of one model is a result, not an exception."""


class RunError(Exception):
    """The run cannot proceed because its arguments, manifest, output directory or cluster are unusable."""
