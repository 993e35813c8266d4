"""What the engine asks of a dataset."""

from typing import Any, Self

from dataservice.config.context import Bound
from dataservice.config.registry import Part
from dataservice.hashing import Indices
from dataservice.imaging import Encoded
from dataservice_client.wire import Array


class Source(Part):
    """Random access to the samples of one version of a dataset.

    One process constructs a source, which scans the data and saves an index. Workers get it as a pickle, so the
    pickle must be small: it names the index, and each worker maps that on first use.
    """

    kind = "dataset"

    fingerprint: str
    """Equal for equal data on any machine: relative names, sizes and labels. Guards resume and replicas."""
    version: str
    """Differs whenever a sample might: adds the location, modification times or ETags, and the arguments."""
    classes: list[str] | None = None
    deterministic = True
    """Whether an index always gives the same sample, so that it may be cached."""
    decodes = False
    """Whether reading costs enough to be worth caching by itself, as decoding an image does."""
    runs_user_code = False
    """Whether reading needs the global generators seeded, and may raise anything."""

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, index: int) -> Any:
        """Return one sample. Under `image` (or `img`) it may hold an `Encoded`, which the engine decodes when it must.

        Raises `DecodeError` if this sample is damaged, `DatasetChanged` if its file is not the one that was indexed,
        and `StorageError` on an outage.
        """
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(f"sample {index} is outside 0 to {len(self) - 1}")
        sample = self.read(index)
        if type(sample) is not dict:
            return sample
        return {name: value.decode() if isinstance(value, Encoded) else value for name, value in sample.items()}

    def read_together(self, indices: list[int]) -> list[Any] | None:
        """Read through a user's `__getitems__`, if that gives what seeding and reading each alone would give."""
        return None

    def read_columns(self, indices: Indices) -> dict[str, Array] | None:
        """Return what default collation makes of these samples, if that can be read in a few array operations."""
        return None

    def index_columns(self, indices: Indices) -> dict[str, Array] | None:
        """Return the collated fields that follow `image`, if the index holds them all. No file is read."""
        return None

    def prefetch(self, indices: Indices) -> None:
        """Start to fetch samples that will be read soon. Returns at once."""

    def locate(self, index: int) -> str | None:
        """Return the file, and the line or member, that a sample comes from."""
        return None

    def labels(self, column: str = "label") -> Array | None:
        """Return every sample's class, if that needs no decoding."""
        return None

    def defaults(self) -> dict[str, Any]:
        """Return what the dataset brings to each of its loaders.

        `transforms` is a list of `Bound` that run before the loader's own, `collate_fn` a callable that the
        loader's overrides, and `sampler` a sampler that the loader may not replace.
        """
        return {}

    @classmethod
    def adopt(cls, made: Any, bound: Bound) -> Self:
        from dataservice.sources.user import UserSource

        return UserSource(made, bound)  # type: ignore[return-value]
