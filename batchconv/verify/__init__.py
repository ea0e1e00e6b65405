"""Running the written file in LiteRT, and comparing its outputs with the source's."""

from batchconv.verify.litert_process import start_process as start_runtime
from batchconv.verify.verifier import verify

__all__ = ["start_runtime", "verify"]
