"""Extract the code blocks and commands of the manual's pages."""

import re
import shlex
import textwrap
from typing import NamedTuple

_FENCED_BLOCK = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
# Inline code is a complete command only if it has a positional argument and then an option.
_INLINE_COMMAND = re.compile(r"`(pinglab [a-z]+ [^-`][^`]*\s--[^`]*)`")


class CodeBlock(NamedTuple):
    language: str
    line_number: int  # of the first line of `source` in the page
    source: str


def parse_blocks(text):
    """Return the fenced blocks of a Markdown page, then its inline `pinglab` commands."""

    def build_block(language, match, group):
        line_number = text.count("\n", 0, match.start(group)) + 1
        return CodeBlock(language, line_number, textwrap.dedent(match[group]))

    return [
        *(build_block(match[2], match, 3) for match in _FENCED_BLOCK.finditer(text)),
        *(build_block("inline", match, 1) for match in _INLINE_COMMAND.finditer(text)),
    ]


def read_pages(root):
    """Return the blocks of README.md and of every page in docs/, by path relative to `root`."""
    return {
        path.relative_to(root).as_posix(): parse_blocks(path.read_text(encoding="utf-8"))
        for path in [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    }


def select_blocks(blocks, *languages):
    return [block for block in blocks if block.language in languages]


def parse_commands(blocks):
    """Return the arguments of every `pinglab` command in `blocks`."""
    lines = [block.source for block in select_blocks(blocks, "inline")]
    for block in select_blocks(blocks, "sh"):
        lines += block.source.replace("\\\n", " ").splitlines()
    # Environment assignments and `python -m` may precede the program's name.
    pattern = r"\s*(?:\w+=\S*\s+)*(?:python -m )?pinglab\s(.*)"
    matches = (re.fullmatch(pattern, line, re.DOTALL) for line in lines)
    return [shlex.split(match[1], comments=True) for match in matches if match]
