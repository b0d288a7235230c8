"""The error for data that is whole, and still must not be read as it was named."""

from equipart_data.errors import DataError


class RefusalError(DataError):
    """The data is ambiguous or too large. It stops the command, where damage would cost only some images."""
