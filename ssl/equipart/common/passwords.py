"""Keeps the passwords in URLs out of settings and records. The data package holds them for its requests."""

from equipart.common.nested import map_texts  # noqa: F401 MOVED
from equipart.errors import (
    refuse_password,  # noqa: F401 MOVED
)


def without_stored_password(text: str) -> str:
    """For a text from a stored file, as releases wrote passwords there. One that was typed since wins over it."""
    if "://" not in text or not {"@", "?"} & set(text):
        return text
    # Imported late: it loads torch, which `equipart status` should not wait for.
    from equipart_data.sources.credentials import hide_credentials, with_credentials, without_credentials

    public = hide_credentials(text)
    return without_credentials(text) if with_credentials(public) == public else public
