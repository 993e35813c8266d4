"""One rank's loader inside a worker: finds the rows of each step, and makes their frames."""

import contextlib
import itertools
import pickle
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataservice.engine import operations, planner
from dataservice.engine.feed import Feed, iterate_dataset
from dataservice.engine.framing import FrameWriter
from dataservice.engine.loading import library_build
from dataservice.engine.pipeline import Batch, Pipeline
from dataservice.engine.planner import End, Pull
from dataservice.engine.recipe import Made, Outline, Piece, Recipe, Share
from dataservice.engine.rows import Faults, Rows
from dataservice.hashing import Indices, Keys, derive, digest, key, unit
from dataservice.sampling.schedule import Data, schedule
from dataservice.sources.user import UserSource
from dataservice_client.errors import ConfigError, DataServiceError, SampleError
from dataservice_client.frames import Frame
from dataservice_client.wire import Array

_SPARE_TRIES = 1000


def homes(indices: Indices, share: Share) -> Array:
    """Say which samples are this replica's, by weighted rendezvous hashing: only a lost replica's samples move."""
    names = sorted(share.weights)
    draws = unit(derive(np.array([key("home", name) for name in names], np.uint64)[:, None], indices))
    waits = -np.log1p(-draws) / np.array([share.weights[name] for name in names])[:, None]
    mine: Array = waits.argmin(axis=0) == names.index(share.replica)
    return mine


class Job:
    def __init__(self, recipe: Recipe, pipeline: Pipeline, counts: Counter[str]) -> None:
        self.recipe, self.pipeline, self._counts = recipe, pipeline, counts
        self._source = source = pipeline.source
        self._iterable = source.dataset if isinstance(source, UserSource) and source.iterable else None
        data = Data(
            length=None if self._iterable is not None else len(source),
            labels=source.labels,
            lengths=self._lengths,
            sampler=source.defaults().get("sampler"),
            dataset=source.dataset if isinstance(source, UserSource) else source,
        )
        sampler, batch_sampler = (next(iter(recipe.bound(name)), None) for name in ("sampler", "batch_sampler"))
        self._measured: Array | None = None
        self.schedule = schedule(recipe.options, sampler, batch_sampler, data, recipe.rank, recipe.world_size)
        self._feeds: dict[int, Feed] = {}
        self._epoch_key = -1, 0
        self.failure: DataServiceError | None = None
        """What stopped the last task, with its cause, for a caller in this process."""

    def close(self) -> None:
        """Let go of the order and the dataset now: they refer back to the job, and a collection may be far off."""
        vars(self).clear()

    def _lengths(self, field: str | None) -> Array:
        from dataservice.engine.lengths import sample_lengths

        prefix = list(itertools.takewhile(lambda each: each.transform.deterministic, self.pipeline.operations))
        transforms = [each.transform for each in prefix]
        identity = operations.identity(prefix)
        self._measured = sample_lengths(self._source, transforms, identity, field, self.pipeline.context)
        return self._measured

    def outline(self) -> Outline:
        recipe, order, dealing = self.recipe, self.schedule, self.schedule.dealing
        if not order.spooled and order.length != 0:
            self._rows(Piece(0, 0, 1, False, 0, 1))  # An order that cannot be computed fails now, not mid-epoch.
        length = recipe.dataset.length if self._iterable is not None else order.length
        # Packing, and sorting by length, make the order depend on the transforms.
        packing = recipe.options.pack and self._source.fingerprint
        lengths = self._measured is not None and digest(self._measured)
        facts = {
            "dataset": recipe.dataset.name,
            "fingerprint": recipe.dataset.fingerprint,
            "version": recipe.dataset.edition,
            "order": digest(order.identity, packing, lengths) if packing or lengths else order.identity,
            "spec": recipe.spec,
            "build": library_build(),
            "steps": None if length is None else dealing.steps(length),
            "global_batch": dealing.global_batch,
            "world_size": recipe.world_size,
            "shuffled": order.shuffled,
            "sharded": order.sharded,
            "endless": order.endless,
            "max_skipped": recipe.options.max_skipped,
            "share_by": "rows" if self.pipeline.splits_by_rows else "steps",
        }
        pull_size = 1 if self._iterable is not None else 64 if order.whole_batches else 4096
        return Outline(dealing, length, order.spooled, pull_size, order.start, facts, self.pipeline.loading.fills)

    def feed(self, stream: int, open_streams: Sequence[int]) -> Feed:
        self._feeds = {number: feed for number, feed in self._feeds.items() if number in open_streams}
        if stream not in self._feeds:
            self._feeds[stream] = self._new_feed()
        return self._feeds[stream]

    def _new_feed(self) -> Feed:
        return Feed(self._items, self.schedule.dealing.world_size, pickled=self._iterable is not None)

    def _items(self, epoch: int) -> Iterator[Any]:
        if self._iterable is None:
            return self.schedule.items(epoch)
        return iterate_dataset(self.recipe.dataset.name, self._iterable, self.recipe.options.seed, epoch)

    def _keys(self, epoch: int, positions: Indices) -> Keys:
        if self._epoch_key[0] != epoch:
            shard = self.recipe.rank if self.schedule.sharded else None
            self._epoch_key = epoch, key("sample", self.recipe.options.seed, epoch, shard)
        return derive(self._epoch_key[1], positions)

    def _rows(self, piece: Piece) -> tuple[Rows, Array]:
        """Return a piece's rows, and which of them are not filler."""
        order, positions = self.schedule, np.arange(piece.start, piece.stop)
        keys, valid = self._keys(piece.epoch, positions), positions < piece.end
        if self._iterable is not None:
            indices = positions % piece.end
        elif order.whole_batches:
            indices = np.array(piece.items[0], np.int64) if piece.items else order.batch(piece.epoch, piece.start)
            keys, valid = derive(keys, np.arange(len(indices))), valid.repeat(len(indices))
        else:
            indices = np.array(piece.items, np.int64) if piece.items else order.indices(piece.epoch, positions)
        loaded = self._iterable is not None and piece.items
        samples = list(map(pickle.loads, loaded)) if loaded else [None] * len(indices)
        faults = Faults(self.recipe.dataset.name, self._source, self.recipe.options.on_error == "skip")
        return Rows(indices, keys, np.arange(len(indices)), samples, faults), valid

    def walk(self, epoch: int, offset: int, epochs: int | None) -> Iterator[Piece | End]:
        """Plan here, reading a spooled order as it goes."""
        outline = self.outline()
        steps = planner.plan(outline, epoch, planner.first_offset(outline, epoch, offset), epochs)
        feed, reply = self._new_feed(), None
        with contextlib.suppress(StopIteration):
            while True:
                step = steps.send(reply)
                reply = feed.pull(*step) if isinstance(step, Pull) else None
                if not isinstance(step, Pull):
                    yield step

    def preview(self, epoch: int, limit: int) -> dict[str, Any]:
        batches: list[list[int]] = []
        for step in self.walk(epoch, 0, 1):
            if isinstance(step, End) or limit <= 0:
                break
            batches.append(self._rows(step)[0].indices.tolist())
            limit -= len(batches[-1]) or 1
        facts = self.outline().facts
        flags = {"is_shuffled": facts["shuffled"], "is_sharded": facts["sharded"], "complete": isinstance(step, End)}
        return {"batches": batches, "steps": facts["steps"], **flags}

    def _own_rows(self, piece: Piece) -> Rows:
        rows, share = self._rows(piece)[0], self.recipe.share
        return rows.select(homes(rows.indices, share)) if share and share.by == "rows" else rows

    def prefetch(self, piece: Piece) -> None:
        if self._iterable is None:
            self.pipeline.loading.prefetch(self._own_rows(piece).indices)

    def assist(self, piece: Piece, part: int, parts: int) -> None:
        """Decode one of the later parts of a batch that another worker has begun."""
        rows = self._own_rows(piece)
        with self.pipeline.loading.held():
            self.pipeline.loading.fill(rows.select(np.arange(len(rows)) * parts // max(1, len(rows)) == part))

    def make(self, pieces: Sequence[Piece], writer: FrameWriter) -> Made:
        began = time.perf_counter()
        samples, skipped, error = [], [], None
        self._counts.clear()
        self.failure = None
        try:
            with self.pipeline.loading.held():
                for piece in pieces:
                    frame = self._frame(piece, writer)
                    writer.write(frame)
                    samples.append(len(frame.indices))
                    skipped += frame.info.get("skipped", [])
        except DataServiceError as failure:
            self.failure, error = failure, failure.to_json()
        counts: dict[str, float] = dict(self._counts)
        counts["transform"] = time.perf_counter() - began - counts.get("read", 0) - counts.get("decode", 0)
        return Made(writer.edges, samples, counts, skipped, error)

    def _frame(self, piece: Piece, writer: FrameWriter) -> Frame:
        rows, valid = self._rows(piece)
        if not len(rows):
            raise ConfigError(f"the batch sampler gave an empty batch at position {piece.start}")
        step = self.schedule.dealing.step_at(piece.offset)
        info: dict[str, Any] = {"epoch": piece.epoch, "step": step, "offset": piece.offset, "end": piece.end}
        info["last"] = piece.last
        share, first = self.recipe.share, rows
        if share and share.by == "rows":
            rows = rows.select(homes(rows.indices, share))
            info["rows"] = []
            if not len(rows):
                return Frame("batch", info)
        batch = self.pipeline.run(rows, writer.allocate, loaded=self._iterable is not None)
        if rows.faults.skipped:
            order = first.indices.tolist()
            info["skipped"] = sorted(rows.faults.skipped, key=lambda each: order.index(each["index"]))
            if "rows" in info:
                info["skipped_rows"] = [order.index(each["index"]) for each in info["skipped"]]
            for each in info["skipped"]:
                each.pop("traceback", None)  # It names this machine's paths, and batches are the same everywhere.
        if batch is None:
            batch = self._spare(piece, first, writer)
            return Frame("batch", info, batch.value, batch.steps, batch.rows.indices, np.zeros(1, bool))
        if "rows" in info:
            info["rows"] = batch.rows.places.tolist()
        return Frame("batch", info, batch.value, batch.steps, batch.rows.indices, valid[batch.rows.places])

    def _spare(self, piece: Piece, failed: Rows, writer: FrameWriter) -> Batch:
        """Find one good sample to stand in for a batch whose rows were all skipped."""
        iterable = self._iterable is not None
        if iterable:
            candidates: Iterator[tuple[int, Any]] = enumerate(self._items(piece.epoch))
        else:
            drawn = derive(failed.keys[:1], np.arange(_SPARE_TRIES)) % np.uint64(len(self._source))
            candidates = ((index, None) for index in dict.fromkeys(drawn.tolist()))
        faults = Faults(self.recipe.dataset.name, self._source, skip=True)
        for index, sample in itertools.islice(candidates, _SPARE_TRIES):
            rows = Rows(np.array([index]), failed.keys[:1], failed.places[:1], [sample], faults)
            if batch := self.pipeline.run(rows, writer.allocate, loaded=iterable):
                return batch
        first = failed.faults.skipped[0]
        details = {name: first[name] for name in ("dataset", "index", "file")}
        raise SampleError(f"no good sample is left to fill a batch; the first failure: {first['detail']}", **details)
