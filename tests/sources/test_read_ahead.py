import os
import queue

import pytest

from dataservice.sources.file import File
from dataservice.sources.read_ahead import ReadAhead


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the kernel takes no advice")
def test_files_are_announced_once_each_and_only_for_a_while_after_a_read_has_waited(tmp_path):
    ahead, opened = ReadAhead(), queue.Queue()
    ahead.note(20e-6, 100_000)
    assert not ahead.credit
    ahead.note(5e-3, 100_000)
    spans = [(File(str(number), 1, 0), 0, 1) for number in range(ahead.credit)]
    for batch in (spans[:10], spans[:10], spans[10:]):
        assert ahead.credit
        ahead.announce(batch, lambda file: opened.put(int(file.path)) or os.open(tmp_path, os.O_RDONLY))
    assert sorted(opened.get(timeout=20) for _ in spans) == list(range(len(spans))) and not ahead.credit
