"""The error that commands report as one line instead of a traceback."""


class InputError(ValueError):
    """Something the user gave cannot be used. The message names it and says what to do."""
