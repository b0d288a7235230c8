"""Keeps the passwords in URLs out of settings and records. The data package holds them for its requests."""

from equipart.common.nested import map_texts  # noqa: F401 MOVED
from equipart.errors import InputError


def without_stored_password(text: str) -> str:
    """For a text from a stored file, as releases wrote passwords there. One that was typed since wins over it."""
    if "://" not in text or not {"@", "?"} & set(text):
        return text
    # Imported late: it loads torch, which `equipart status` should not wait for.
    from equipart_data.sources.credentials import hide_credentials, with_credentials, without_credentials

    public = hide_credentials(text)
    return without_credentials(text) if with_credentials(public) == public else public


def refuse_password(key: str, text: str, advice: str) -> str:
    """For a `text` that another program stores, and needs whole. A password from a variable is not in it."""
    if "://" in text and "@" in text:
        from equipart_data.sources.credentials import hide_credentials

        public = hide_credentials(text)
        if public.count("@") < text.count("@") and public.count("$") == text.count("$"):
            raise InputError(f"{key} has a password in a URL, which would be stored in a file: {advice}")
    return text
