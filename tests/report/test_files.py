import base64
import csv
from html.parser import HTMLParser
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest

from ksse.report import figures, heat_maps
from ksse.report.files import write_report
from ksse.report.grid import Grid
from ksse.spreadsheet import write_csv


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.links = [link for link in self.links if not link.startswith("#")]

    def handle_data(self, data):
        self.texts.append(data)

    def texts_in_pictures(self):
        pictures = (base64.b64decode(link.partition(",")[2]) for link in self.links)
        return {text for svg in pictures for text in ElementTree.fromstring(svg).itertext()}


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_users_text_stays_text_in_every_file(make_sweep, tmp_path):
    classes = ["<script>alert(1)</script>", r"$\frac{a$", "犬 & co", "bell\a", "bad\udcff"]
    path, error = "=cmd|a_b%#{x}~^\\--<i>", "<img src=x onerror=alert(1)>"
    jobs = [({"data.path": path}, {"val": 80.0}), ({"data.path": "other"}, error)]
    page = Page(write_report(Grid(make_sweep(jobs, classes, name="<b>x")), tmp_path / "out"))

    assert not page.tags & {"script", "i", "b", "link"}
    assert page.links and all(link.startswith("data:image/svg+xml;base64,") for link in page.links)
    shown = {*classes[:3], r"bell\x07", r"bad\udcff"}
    assert shown | {path, error, f"Traceback of {error}"} <= set(page.texts)
    assert shown <= page.texts_in_pictures()
    assert read_csv(tmp_path / "out/results.csv")[1][1] == "'" + path
    escaped = (
        r"=cmd\textbar{}a\_b\%\#\{x\}\textasciitilde{}\textasciicircum{}\textbackslash{}"
        r"-{}-\textless{}i\textgreater{}"
    )
    latex = (tmp_path / "out/table.tex").read_text()
    assert escaped in latex and r"$80.00$ {\scriptsize $[75.0, 85.0]$}" in latex
    pdfs = {pdf.stem for pdf in (tmp_path / "out").glob("*.pdf") if pdf.read_bytes()[:4] == b"%PDF"}
    assert pdfs == {plot.name for plot in figures.PLOTS} - {"labels-per-class"}


def test_numbers_stay_numbers_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "a.csv", [[-1.5, "-2", "-1e-3", "-2+3", " @x", "\tx", "a,\nb", None]])
    assert read_csv(tmp_path / "a.csv") == [
        ["-1.5", "-2", "-1e-3", "'-2+3", "' @x", "'\tx", "a,\nb", ""]
    ]


def test_a_sweep_with_no_finished_job_reports_why(make_sweep, tmp_path):
    sweep = make_sweep([({"size": 1}, "too small"), ({"size": 2}, None)])
    text = " ".join(Page(write_report(Grid(sweep), tmp_path / "out")).texts)
    assert "1 failed, 1 pending" in text and "too small" in text


def test_heat_maps_put_each_value_at_its_settings(make_sweep):
    jobs = [
        (
            {"c": c, "a": a, "b": b},
            "failed" if (a, b, c) == (1, 2, 0) else {"val": 10 * a + b + c / 10},
        )
        for c, a, b in product(range(2), range(1, 4), range(4))
    ]
    *panels, _ = heat_maps.accuracy_heat_maps(Grid(make_sweep(jobs))).axes
    for c, axes in enumerate(panels):
        assert (axes.get_xlabel(), axes.get_ylabel(), axes.get_title()) == ("b", "a", f"c={c}")
        expected = np.add.outer([10, 20, 30], np.arange(4)) + c / 10
        expected[0, 2] = expected[0, 2] if c else np.nan
        np.testing.assert_allclose(axes.collections[0].get_array().filled(np.nan), expected)


@pytest.mark.parametrize("test", [False, True])
def test_accuracy_against_labels_follows_the_cell_that_validation_prefers(make_sweep, test):
    jobs = [
        (
            {"labels_per_class": count, "weight": weight},
            {"val": top1 + weight} | ({"test": top1 - weight} if test else {}),
        )
        for count, top1 in (("null", 80), (1, 40), (5, 60))
        for weight in (1, 2)
    ]
    [axes] = figures.accuracy_by_labels(Grid(make_sweep(jobs))).axes
    [line] = [bars[0] for bars in axes.containers if bars.get_label() == "ksse"]
    shift = -2 if test else 2
    assert line.get_xydata().tolist() == [[1, 40 + shift], [5, 60 + shift], [40, 80 + shift]]
