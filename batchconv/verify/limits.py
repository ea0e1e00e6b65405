"""The limits on the time, work and memory of a verification."""

from batchconv.interpreter import ResourceLimitError

TIMEOUT_SECONDS = 120
MAX_WORK = 6e10  # about a minute
MAX_LIVE_BYTES = 1 << 30  # of the tensors that the reference holds at one time, excluding weights
MAX_RUNTIME_BYTES = 4 << 30  # that LiteRT may allocate, besides its copies of the weights


class TransientLimitError(ResourceLimitError):
    """The limit depends on the machine's load, so a failure with this cause must not be cached."""


class VerificationTimeoutError(TransientLimitError):
    def __init__(self) -> None:
        super().__init__(f"verification takes more than {TIMEOUT_SECONDS} s")
