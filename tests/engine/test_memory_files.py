import os
from pathlib import Path

import numpy as np
import pytest

from dataservice.engine.cache import Section
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.memory_files import HUGE_PAGE, make_huge, map_aligned, memory_file


@pytest.fixture
def fd():
    yield (made := memory_file("tested", 4 * HUGE_PAGE + 5000))
    os.close(made)


def test_a_mapping_is_aligned_shared_and_lasts_as_long_as_any_view_of_it(fd):
    mapped = map_aligned(fd, os.fstat(fd).st_size)
    assert mapped.ctypes.data % HUGE_PAGE == 0
    tail = mapped[-3:]
    del mapped
    tail[:] = list(b"end")
    assert os.pread(fd, 9, os.fstat(fd).st_size - 3) == b"end"
    assert "dataservice-tested" in Path("/proc/self/maps").read_text()
    del tail
    assert "dataservice-tested" not in Path("/proc/self/maps").read_text()


def test_a_file_that_cannot_be_mapped_is_an_error():
    with open(__file__) as read_only, pytest.raises(PermissionError, match="cannot map 100 bytes"):
        map_aligned(read_only.fileno(), 100)


def test_huge_pages_keep_what_was_written_and_take_no_page_before_the_range_or_past_the_file(fd):
    mapped = map_aligned(fd, os.fstat(fd).st_size)
    os.pwrite(fd, b"kept", HUGE_PAGE + 9000)
    make_huge(mapped, 1, len(mapped))
    assert os.lseek(fd, 0, os.SEEK_DATA) == HUGE_PAGE
    assert os.fstat(fd).st_blocks * 512 <= 3 * HUGE_PAGE
    assert os.pread(fd, len(mapped), 0).strip(b"\0") == b"kept"


def test_a_cache_in_memory_is_filled_in_huge_pages(fd):
    make_huge(map_aligned(fd, 4 * HUGE_PAGE), 0, 1)
    if os.fstat(fd).st_blocks * 512 < HUGE_PAGE:
        pytest.skip("this system gives no huge pages")
    file = CacheFile.in_memory(1 << 30)
    section = Section(file, "0" * 32, 10)
    with section.held():
        section.put(3, {"image": np.full((9, 9, 3), 7, np.uint8)}, bare=True)
        assert (section.get(3, section.entry(3)) == 7).all()
    assert HUGE_PAGE <= os.fstat(file.fd).st_blocks * 512 <= file.used + HUGE_PAGE
