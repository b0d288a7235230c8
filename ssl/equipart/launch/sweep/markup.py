"""Tables in Markdown and LaTeX, in which every cell stays plain text."""

import re

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # At the start of a row, these two would be arguments of the line break before it.
        "*": "{*}",
        "±": r"$\pm$",
        "\n": " ",
    }
)
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")  # An underscore within a word is text.


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        escaped = [_MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell.replace("\n", " ")) for cell in cells]
        return f"| {' | '.join(escaped)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def latex_table(header: list[str], rows: list[list[str]]) -> str:
    """A `tabular` that needs no package."""

    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"

    begin = r"\begin{tabular}{" + "l" * len(header) + "}"
    return "\n".join([begin, r"\hline", line(header), r"\hline", *map(line, rows), r"\hline", r"\end{tabular}"])
