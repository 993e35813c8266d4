import os

import numpy as np
import pytest

from dataservice.engine.cache import MISS, Section
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.disk_reads import DiskReads


def test_a_cache_larger_than_memory_is_read_directly_and_still_checked(tmp_path):
    file = CacheFile.in_folder(tmp_path, 64 << 20)
    section, reads = Section(file, "0" * 32, 20), DiskReads.of(file)
    if reads._direct_fd is None:
        pytest.skip("this file system has no direct reads")
    reads._direct, reads._decided_at = True, float("inf")  # As when the cache has outgrown the memory limit.
    images = [np.random.default_rng(n).integers(0, 256, (50 + n, 61, 3), np.uint8) for n in range(20)]
    with section.held():
        for index, image in enumerate(images):
            section.put(index, {"image": image, "label": index}, bare=False)
        entries = section.entries(np.arange(20))
        os.pwrite(file.fd, b"scribble", file.mapped.tobytes().find(images[7].tobytes()) + 100)
        section.prefetch(entries)
        found = [section.get(index, entry) for index, entry in enumerate(entries.tolist())]
    assert found.pop(7) is MISS
    for sample in found:
        assert np.array_equal(sample["image"], images[sample["label"]])
        assert not np.shares_memory(sample["image"], file.mapped)


@pytest.mark.parametrize("cpus", [2, 64])
def test_samples_come_back_whole_and_read_only_however_they_were_written(cpus):
    section = Section(CacheFile.in_memory(1 << 20), "0" * 32, 40, cpus)
    images = [np.random.default_rng(n).integers(0, 256, (100 + n, 99, 3), np.uint8) for n in range(40)]
    with section.held():
        for index, image in enumerate(images):
            section.put(index, {"image": image, "label": index}, bare=False)
        found = [section.get(index, section.entry(index)) for index in range(40)]
    kept = [sample for sample in found if sample is not MISS]
    assert 20 < len(kept) < 40
    for sample in kept:
        assert np.array_equal(sample["image"], images[sample["label"]])
        assert not sample["image"].flags.writeable
