"""Access to fsspec file systems: exact URLs, errors that name their cause, and logs without credentials."""

import errno
import functools
import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlsplit

from batchconv._utils.printing import redact_credentials

_URL_DELIMITERS = "!$&'()*+,/:;=?@[]%"
_ERRNO_BY_HTTP_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}


def is_http(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


@contextmanager
def open_filesystem(location: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system of the URI `location` and the path in it. Every failure becomes an `OSError`."""
    import fsspec

    _install_log_redaction()
    try:
        filesystem, path = _open_http(location) if is_http(location) else fsspec.url_to_fs(location)
        filesystem.invalidate_cache()
        yield filesystem, path
    except Exception as error:  # each client library has its own exceptions for credentials and connections
        raise _translate_error(error, location) from None  # the original may hold the URL and the request headers


def _open_http(url: str) -> tuple[Any, str]:
    """Disable requoting, also of redirects: a signature covers the exact bytes of the path and the query."""
    import fsspec
    import yarl

    filesystem_class = fsspec.get_filesystem_class("http")
    client_options = fsspec.config.apply_config(filesystem_class, {}).get("client_kwargs") or {}
    filesystem = filesystem_class(encoded=True, client_kwargs=client_options | {"requote_redirect_url": False})
    parts = urlsplit(url)
    target = re.sub("%(?![0-9A-Fa-f]{2})", "%25", parts.path + (f"?{parts.query}" if parts.query else ""))
    return filesystem, f"{yarl.URL(f'{parts.scheme}://{parts.netloc}')}{quote(target, _URL_DELIMITERS)}"


def _translate_error(error: BaseException, location: str) -> OSError:
    if is_http(location):
        if isinstance(error, FileNotFoundError):  # fsspec wraps every failed metadata request in one
            error = error.__cause__ or error
        if isinstance(status := getattr(error, "status", None), int) and status >= HTTPStatus.BAD_REQUEST:
            phrase = HTTPStatus(status).phrase if status in HTTPStatus else ""
            return OSError(
                _ERRNO_BY_HTTP_STATUS.get(status), f"HTTP {status} {phrase}".strip(), redact_credentials(location)
            )
    # `OSError` selects its subclass by errno, which file systems often leave unset.
    kinds = (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if kind is FileNotFoundError and is_http(location):
        reason = "HTTP 404 Not Found"
    return kind(getattr(error, "errno", None), redact_credentials(reason), redact_credentials(location))


@functools.cache
def _install_log_redaction() -> None:
    """Redact each log record on creation. A filter would cover only one logger or one handler."""
    create_record = logging.getLogRecordFactory()

    def create_redacted_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = create_record(*arguments, **keywords)
        _redact_record(record)
        return record

    logging.setLogRecordFactory(create_redacted_record)


def _redact_record(record: logging.LogRecord) -> None:
    try:
        message = record.getMessage()
    except Exception:  # a malformed logging call is the handler's to report
        return
    if "://" in message:
        if isinstance(record.args, tuple) and any(isinstance(value, BaseException) for value in record.args):
            # The repr of an HTTP error lists the headers, including Authorization and Set-Cookie.
            record.args = tuple(str(value) if isinstance(value, BaseException) else value for value in record.args)
        record.msg, record.args = redact_credentials(record.getMessage()), ()
    if record.exc_info and record.exc_info[1]:
        text = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        if redact_credentials(text) != text:
            record.exc_info, record.exc_text = None, redact_credentials(text)
