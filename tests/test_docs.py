"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest

from ksse.cli.arguments import SUBCOMMANDS
from ksse.cli.main import main
from ksse.features import api
from tests.data.pictures import TINY, class_folders

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TAKE_A_CONFIG = {"extract", "audit", "pretrain"}
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"ksse\b", line)]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos")
    (class_folders(tmp_path / "more") / "dog").rename(tmp_path / "new_photos")
    # No test downloads, so a backbone that is given by name becomes a tiny untrained one.
    described = api.as_backbone
    monkeypatch.setattr(api, "as_backbone", lambda b: TINY if isinstance(b, str) else described(b))
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), vars(module))


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands_compose(page, capsys, monkeypatch):
    # `main` would otherwise take over this process's signals and logging.
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("ksse.cli.main.show_progress", lambda: None)
    for words in commands(page):
        without_config = set(words[:1]) & (set(SUBCOMMANDS) - TAKE_A_CONFIG)
        if without_config or {"--from", "--config-dir"} & set(words):
            continue  # these need files of the reader's
        try:
            code = main([*words, "--cfg", "job"])
        except SystemExit as stop:
            code = stop.code
        assert code == 0, (words, capsys.readouterr().err)


@every_page
def test_links_lead_to_files_and_headings(page):
    for target in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text("utf-8")):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
