from pinglab.io.html_tables import format_html_tables


def test_text_is_escaped_in_title_caption_header_and_cells():
    html = format_html_tables("<i>", {"<u>": [{"<s>": "<em>"}]})
    for tag in "i", "u", "s", "em":
        assert f"<{tag}>" not in html and f"&lt;{tag}&gt;" in html


def test_missing_entries_are_blank_and_integers_stay_exact():
    html = format_html_tables("", {"sizes": [{"size": 10_000_001}, {"rate_hz": 1 / 3}]})
    assert "<td>10000001</td>" in html and "<td>0.333333</td>" in html
    assert html.count("<td></td>") == 2


def test_empty_table_is_omitted_and_long_table_is_elided():
    html = format_html_tables("", {"empty": [], "long": {"index": range(1000)}})
    assert "empty" not in html and "<td>999</td>" in html and html.count("<tr") < 50
