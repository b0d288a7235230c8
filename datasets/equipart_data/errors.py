"""The one exception that bad data raises."""


class DataError(ValueError):
    """A source, a file or a setting cannot be used. The message says why, in one line."""
