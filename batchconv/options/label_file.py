"""Reading the file of the `labels` option."""

from pathlib import Path

from batchconv.diagnostics import DiagnosticError


def read_labels(path: str) -> list[str]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DiagnosticError(f"cannot read {path!r}: {error.strerror}") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise DiagnosticError(f"{path!r} is not UTF-8 text", "Save it as UTF-8, with one label per line.")
    if not text.strip():
        raise DiagnosticError(f"{path!r} has no labels")
    return [line.strip() for line in text.rstrip().split("\n")]
