"""Random access to items that can be produced only once and in order."""

import pickle
import tempfile
import threading
import weakref
from array import array

_MAX_MEMORY_BYTES = 1 << 20


class Spool[T]:
    """An append-only list in an anonymous temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        self._offsets, self._lock = array("q", [0]), threading.Lock()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, item: T) -> None:
        with self._lock:
            self._file.seek(self._offsets[-1])
            pickle.dump(item, self._file)
            self._offsets.append(self._file.tell())

    def read_item(self, index: int) -> T:
        with self._lock:
            self._file.seek(self._offsets[index])
            item: T = pickle.load(self._file)  # only `append` writes this file
        return item
