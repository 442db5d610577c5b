import base64
import csv
import io
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from ksse.report import figures, heat_maps
from ksse.report.files import write_report
from ksse.report.mistakes import confident_mistakes
from ksse.report.names import ReadableNames
from ksse.spreadsheet import write_csv

NAMES = ReadableNames({})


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


def test_users_text_stays_text_in_every_file(make_study, tmp_path):
    classes = ["<script>alert(1)</script>", r"$\frac{a$", "犬 & co", "bell\a", "bad\udcff"]
    path, error = "=cmd|a_b%#{x}~^\\--<i>", "<img src=x onerror=alert(1)>"
    jobs = [({"graph.path": path}, {"val": 80.0}), ({"graph.path": "other"}, error)]
    page = Page(write_report(make_study(jobs, classes, name="<b>x"), tmp_path / "out"))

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
    plots = figures.STUDY_PLOTS + figures.CONDITION_PLOTS
    pdfs = {pdf.stem for pdf in (tmp_path / "out").glob("*.pdf") if pdf.read_bytes()[:4] == b"%PDF"}
    assert pdfs == {plot.name for plot in plots} - {"labels-per-class", "settings"}


def test_the_papers_table_has_methods_by_condition_with_the_best_in_bold(make_study, tmp_path):
    jobs = [
        ({"data.path": path, "graph.column_weight": weight}, {"val": top1 + weight / 4})
        for path, top1 in (("/x/[犬]/é_1.npz", 80.0), ("/x/b/é_1.npz", 60.0))
        for weight in (4, 8)
    ]
    page = Page(write_report(make_study(jobs), tmp_path))
    lines = (tmp_path / "methods.tex").read_text("utf-8").splitlines()
    cells = [line.removesuffix(r" \\").split(" & ") for line in lines if " & " in line]
    assert cells == [
        ["method", r"{[}U+72AC]/é\_1.npz", r"b/é\_1.npz"],
        ["Linear probe", number(70), rf"\textbf{{\boldmath {number(70)}}}"],
        ["KSSE", rf"\textbf{{\boldmath {number(82)}}}", number(62)],
    ]
    text = " ".join(page.texts)
    assert "column weight 8" in text and "column_weight" not in text and "linear_probe" not in text
    if shutil.which("pdflatex"):
        document = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        document += r"\input{methods}\input{table}\end{document}"
        command = ["pdflatex", "-halt-on-error", document]
        subprocess.run(command, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)


def number(top1):
    return rf"${top1}.00$ {{\scriptsize $[{top1 - 5}.0, {top1 + 5}.0]$}}"


def test_the_most_confident_mistakes_come_with_their_own_thumbnails(make_study, tmp_path):
    [job] = make_study([({}, {"val": 80.0})]).jobs
    job.config["data"] = {"_target_": "ksse.data.Folder"}
    for colour in ("red", "blue"):
        Image.new("RGB", (400, 200), colour).save(tmp_path / f"{colour}.png")
    twelve_bits = np.full((8, 8), 4000, np.uint16)
    Image.fromarray(twelve_bits).save(tmp_path / "deep.png")
    rows = [
        ["path", "split", "true_class", "ksse_class", "ksse_margin"],
        [tmp_path / "right.png", "val", "a", "a", 0.99],
        [tmp_path / "tested.png", "test", "a", "b", 0.98],
        [tmp_path / "red.png", "val", "a", "=b", 0.2],
        [tmp_path / "gone.png", "val", "a", "=b", 0.5],
        [tmp_path / "blue.png", "val", "=b", "a", 0.9],
        [tmp_path / "deep.png", "val", "a", "=b", 0.1],
    ]
    write_csv(job.directory.path / "predictions.csv", rows)
    blue, gone, red, deep = confident_mistakes(job, "ksse", "val")
    assert (blue.true_class, blue.predicted_class, gone.thumbnail) == ("=b", "a", None)
    for mistake, channel in ((red, 0), (blue, 2)):
        shown = pixels(mistake)
        assert shown.shape == (80, 160, 3) and shown.mean((0, 1)).argmax() == channel
    assert pixels(deep).min() > 240


def pixels(mistake):
    return np.array(Image.open(io.BytesIO(base64.b64decode(mistake.thumbnail))))


def test_a_data_set_without_files_has_thumbnails_unless_it_is_gone(make_study, tmp_path):
    [job] = make_study([({}, {"val": 80.0})]).jobs
    job.config.update(cache_dir=str(tmp_path), data={"_target_": "ksse.data.Digits"})
    job.config["data"]["test_per_class"] = None
    header = ["path", "split", "true_class", "ksse_class", "ksse_margin"]
    rows = [header, ["Digits test image 7", "test", "a", "b", 0.5]]
    write_csv(job.directory.path / "predictions.csv", rows)
    [mistake] = confident_mistakes(job, "ksse", "test")
    expected = load_digits().images[1207] * 255 / 16
    assert np.abs(pixels(mistake)[..., 0] - expected).mean() < 8
    job.config["data"] = {"_target_": "ksse.data.CIFAR10"}
    assert confident_mistakes(job, "ksse", "test")[0].thumbnail is None


def test_a_random_search_is_drawn_as_points(make_study):
    jobs = [({"a": a, "b": f"b{a}"}, {"val": 50.0 + a}) for a in (1, 7, 40)]
    study = make_study(jobs)
    assert heat_maps.accuracy_heat_maps(study, NAMES) is None
    first, _ = figures.accuracy_by_setting(study, NAMES).axes
    assert first.lines[0].get_xydata().tolist() == [[40, 90], [7, 57], [1, 51]]


def test_numbers_stay_numbers_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "a.csv", [[-1.5, "-2", "-1e-3", "-2+3", " @x", "\tx", "a,\nb", None]])
    assert read_csv(tmp_path / "a.csv") == [
        ["-1.5", "-2", "-1e-3", "'-2+3", "' @x", "'\tx", "a,\nb", ""]
    ]


def test_a_sweep_with_no_finished_job_reports_why(make_study, tmp_path):
    study = make_study([({"size": 1}, "too small"), ({"size": 2}, None)])
    text = " ".join(Page(write_report(study, tmp_path / "out")).texts)
    assert "1 failed, 1 pending" in text and "too small" in text


def test_heat_maps_put_each_value_at_its_settings(make_study):
    jobs = [
        (
            {"c": c, "a": a, "b": b},
            "failed" if (a, b, c) == (1, 2, 0) else {"val": 10 * a + b + c / 10},
        )
        for c, a, b in product(range(2), range(1, 4), range(4))
    ]
    *panels, _ = heat_maps.accuracy_heat_maps(make_study(jobs), NAMES).axes
    for c, axes in enumerate(panels):
        assert (axes.get_xlabel(), axes.get_ylabel(), axes.get_title()) == ("b", "a", f"c {c}")
        expected = np.add.outer([10, 20, 30], np.arange(4)) + c / 10
        expected[0, 2] = expected[0, 2] if c else np.nan
        np.testing.assert_allclose(axes.collections[0].get_array().filled(np.nan), expected)


@pytest.mark.parametrize("test", [False, True])
def test_accuracy_against_labels_follows_the_cell_that_validation_prefers(make_study, test):
    jobs = [
        (
            {"labels_per_class": count, "weight": weight},
            {"val": top1 + weight} | ({"test": top1 - weight} if test else {}),
        )
        for count, top1 in (("null", 80), (1, 40), (5, 60))
        for weight in (1, 2)
    ]
    [axes] = figures.accuracy_by_labels(make_study(jobs), NAMES).axes
    [line] = [bars[0] for bars in axes.containers if bars.get_label() == "KSSE"]
    shift = -2 if test else 2
    assert line.get_xydata().tolist() == [[1, 40 + shift], [5, 60 + shift], [40, 80 + shift]]
