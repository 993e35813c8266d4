from pathlib import Path

import pytest

from dataservice.config.context import Context

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def real_data():
    """Public data sets in their original formats, where a copy lies beside the checkout."""
    if not (SHARED / "data").is_dir():
        pytest.skip("no public data beside the checkout")
    return SHARED / "data"


@pytest.fixture
def context(tmp_path, tmp_path_factory):
    """The context of an operator's config that lies in `tmp_path`."""
    return Context(state_dir=tmp_path_factory.mktemp("state"), base=tmp_path)
