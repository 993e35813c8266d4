import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dataservice.cli.serve import serve
from dataservice.config import files, reference
from dataservice.config.specs import LoaderSpec

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    for page in PAGES:
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)):
            yield pytest.param(page, code, id=f"{page.stem}-{number}")


@pytest.mark.parametrize(("page", "code"), list(blocks("python")))
def test_each_python_snippet_runs(page, code, server, tmp_path):
    for package in re.findall(r"^(?:from|import) (\w+)", code, re.M):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    (tmp_path / "snippet.py").write_text(code.replace("http://127.0.0.1:8000", server.url))
    done = subprocess.run([sys.executable, "snippet.py"], cwd=tmp_path, capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("page", "code"), [each for each in blocks("yaml") if "datasets:" in each.values[1]])
def test_each_yaml_snippet_loads(page, code, tmp_path):
    for base in yaml.safe_load(code).get("base", []):  # It extends the page's first.
        (tmp_path / base).write_text(next(each.values[1] for each in blocks("yaml") if each.values[0] == page))
    (tmp_path / "config.yaml").write_text(code)
    assert files.load(tmp_path / "config.yaml").config.datasets


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_component_reference_is_current():
    assert (ROOT / "docs" / "components.md").read_text() == reference.page() + "\n"


def test_every_flag_and_loader_key_is_documented():
    text = (ROOT / "docs" / "configuration.md").read_text()
    flags = [name for parameter in serve.params for name in parameter.opts if name.startswith("--")]
    assert [name for name in (*flags, *LoaderSpec.model_fields) if f"`{name}" not in text] == []
