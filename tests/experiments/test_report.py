import base64
import json
from html.parser import HTMLParser

import pytest
from small_training import make_small_spec

from pinglab import InputError
from pinglab.experiments.report import write_report
from pinglab.validation.gating import gate

MARKUP = '"><script>alert(1)</script>{{ 7 * 7 }}'
SCORE = {
    "figure": "fig3",
    "quantity": "Loop-on accuracy (%)",
    "published": 89.8,
    "measured": 81.23456,
    "tolerance": "±2.5",
    "status": "miss",
    "seeds": 3,
    "gradient": "rank-one",
}
FIGURE = {"name": "fig3", "title": "T", "caption": "C", "png": "figures/a.png", "csv": ["a.csv"]}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def record():
    return json.dumps(gate(make_small_spec(), engine="eager", dtype="float64"))


@pytest.fixture
def network(record):
    fields = {"name": "on", "seed": 42, "gradient": "exact", "seconds": 61.0}
    return {
        **fields,
        "provenance": {"versions": {"torch": "2.x"}},
        "validation": json.loads(record),
    }


@pytest.fixture
def report(tmp_path):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/a.png").write_bytes(b"picture")
    (tmp_path / "figures/a.csv").write_bytes(b"x,y")

    def write(scores=(SCORE,), **changes):
        study = {"format_version": 1, "scale": "paper", "command": "pinglab reproduce all"}
        study |= {"figures": [FIGURE], "networks": [], "provenance": {}, **changes}
        (tmp_path / "study.json").write_text(json.dumps(study))
        (tmp_path / "scorecard.json").write_text(json.dumps(scores))
        return Page(write_report(tmp_path))

    return write


def test_report_embeds_every_file(report, network):
    page = report(networks=[network, {**network, "seed": 43}])
    embedded = [url.partition(",")[2] for url in page.urls if url.startswith("data:")]
    assert [base64.b64decode(data) for data in embedded] == [b"picture", b"x,y"]
    external_urls = [url for url in page.urls if not url.startswith(("data:", "#"))]
    assert external_urls == ["https://github.com/eoinmurray/pinglab"]
    assert "Loop-on accuracy (%) 89.8 81.23 ±2.5 miss 3 rank-one" in page.text
    for expected in ("exp110", "pinglab reproduce all", "torch 2.x", "0:01:01", "2 passed"):
        assert expected in page.text
    assert "on and 1 more" in page.text
    for check in network["validation"]["links"]["reference"]["checks"]:
        assert f"{check['name']} passed" in page.text


def test_only_a_reduced_scale_is_flagged(report):
    assert "This is a quick run, not a reproduction" in report([], scale="quick").text
    assert "not a reproduction" not in report().text


def test_missing_or_failed_record_is_not_shown_as_passed(report, network):
    network["validation"]["links"]["reference"]["checks"][0]["passed"] = False
    page = report(networks=[network, {**network, "validation": {}}])
    assert "1 failed; 1 no record" in page.text


def test_markup_is_escaped(report, network):
    page = report(
        [{**SCORE, "quantity": MARKUP, "measured": MARKUP}],
        scale=MARKUP,
        command=MARKUP,
        figures=[{**FIGURE, "title": MARKUP, "caption": MARKUP}],
        networks=[{**network, "name": MARKUP}],
        provenance={MARKUP: [MARKUP]},
    )
    assert "script" not in page.tags
    assert MARKUP in page.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format_version = 2"),
        ({"figures": [{**FIGURE, "png": "b.png"}]}, r"cannot read .*b\.png"),
        ({"figures": [{**FIGURE, "csv": ["../study.json"]}]}, "outside figures/"),
        ({"figures": [{"name": "fig3"}]}, r"figures\.0\.title"),
        ({"scores": [{**SCORE, "status": "fine"}]}, r"scorecard\.json is corrupt \(0\.status"),
    ],
)
def test_corrupt_directory_is_rejected_and_keeps_its_report(report, tmp_path, changes, message):
    text = report().text
    with pytest.raises(InputError, match=message):
        report(**changes)
    assert Page(tmp_path / "report.html").text == text


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="pinglab reproduce"):
        write_report(tmp_path)
