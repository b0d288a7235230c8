"""Text that a spreadsheet must not run as a formula."""

import re

_FORMULA = r"""(?=['"]*[=+\-@])"""
# A spreadsheet may also start a cell after a semicolon or a tab, whatever is quoted.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"


def escape(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running any of it as a formula. The report's script does the same."""
    return re.sub(_CELL_START + _FORMULA, "'", text)


def unescape(cell: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", "", cell)
