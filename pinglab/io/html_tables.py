"""HTML tables for `_repr_html_`, which notebooks display."""

from collections.abc import Mapping
from html import escape
from typing import Any

MAX_DISPLAYED_ROWS = 40


def format_html_tables(title: str, tables: Mapping[str, Any]) -> str:
    """A title and a captioned table for each non-empty value of `tables`, with all text escaped.

    A value is anything that `pandas.DataFrame` accepts, such as a list of dicts. Its index is
    omitted, missing entries are blank, and the middle of a long table is elided.
    """
    import pandas as pd

    blocks = [f"<p><b>{escape(title)}</b></p>"]
    for caption, rows in tables.items():
        if not (frame := pd.DataFrame(rows, dtype=object)).empty:
            table = frame.fillna("").to_html(
                index=False, border=0, max_rows=MAX_DISPLAYED_ROWS, float_format="{:.6g}".format
            )
            blocks.append(table.replace(">", f"><caption>{escape(caption)}</caption>", 1))
    # Without these classes, Jupyter typesets the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'
