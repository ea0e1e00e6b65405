"""The state that the comparisons of one verification share."""

from batchconv.interpreter import Deadline, Interpreter, Observer, OpaqueOpRunner, ResourceLimits
from batchconv.verify import limits


class VerificationSession:
    """Holds one deadline, which starts now and covers the reference and LiteRT for all signatures of a model."""

    def __init__(self, opaque_op_runner: OpaqueOpRunner | None = None) -> None:
        self.deadline = Deadline(limits.TIMEOUT_SECONDS, limits.VerificationTimeoutError)
        self._opaque_op_runner = opaque_op_runner

    def create_interpreter(self, observer: Observer | None = None, seed: int = 0) -> Interpreter:
        """Return a NumPy interpreter with initial state, which raises `ResourceLimitError` at a limit."""
        return Interpreter(
            observer=observer,
            seed=seed,
            deadline=self.deadline,
            limits=ResourceLimits(limits.MAX_WORK, limits.MAX_LIVE_BYTES),
            opaque_op_runner=self._opaque_op_runner,
        )
