"""Sanitization of untrusted text for terminals, logs and reports."""

import re

_PASSWORD = re.compile(r"(://[^/\s:]*:)[^/\s]*@")
_WEB_TOKEN = re.compile(r"(https?://)[^/\s:]*@", re.IGNORECASE)
# A signed URL is itself a credential. In other schemes `?` may be a wildcard, so a query must have a parameter.
_QUERY = re.compile(
    r"""(https?://[^\s?]*\?|://[^\s?]*\?(?=[\w.-]+=))(?:[^\s'"]|'(?=[\w%&=+/-]))*[^\s'":.,]""", re.IGNORECASE
)


def redact_credentials(text: str) -> str:
    """Return `text` with the credentials in its URIs replaced by `***`."""
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1***", _WEB_TOKEN.sub(r"\1***@", _PASSWORD.sub(r"\1***@", text)))


def sanitize_text(text: str) -> str:
    """Redact `text` and escape control characters, so that it cannot move the cursor, forge a line or break XML."""
    text = redact_credentials(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def sanitize_lines(text: str) -> str:
    return "\n".join(map(sanitize_text, text.split("\n")))
