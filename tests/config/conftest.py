import sys
import textwrap

import pytest

from dataservice.config.code import Code


@pytest.fixture
def write(tmp_path):
    """Write a file under `tmp_path`, and afterwards forget whatever was imported from there."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    paths, finders = list(sys.path), list(sys.meta_path)
    yield write
    Code((str(tmp_path),)).activate(afresh=True)
    sys.path[:], sys.meta_path[:] = paths, finders
