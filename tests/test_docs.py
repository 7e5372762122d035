"""The manual stays true: its examples run, its links lead somewhere, and it omits no name."""

import doctest
import importlib
import re

import pytest

import repcap_jax
from repcap_jax.cli.main import COMMANDS
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def examples():
    for page in PAGES:
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            mark = (
                pytest.mark.hub
                if re.search(r'"(EleutherAI|distilbert)/', code)
                else pytest.mark.slow
            )
            yield pytest.param(code, id=f"{page.stem}-{number}", marks=mark)


@pytest.mark.parametrize("code", list(examples()))
@pytest.mark.filterwarnings("ignore::repcap_jax.RepcapWarning")
def test_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::repcap_jax.RepcapWarning")
def test_docstring_examples():
    modules = {
        importlib.import_module(getattr(repcap_jax, n).__module__) for n in repcap_jax.__all__
    }
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_and_flag_is_documented():
    assert [name for name in repcap_jax.__all__ if f"`{name}`" not in MANUAL] == []
    for command in COMMANDS:
        flags = importlib.import_module(f"repcap_jax.cli.{command}").define_flags()
        assert [flag for flag in flags if not re.search(rf"--{flag}\b", MANUAL)] == []
