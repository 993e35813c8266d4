"""What users write. Test servers import this file from beside their config, as `user_code`."""

import ctypes
import os
import random
import time
from collections import namedtuple
from pathlib import Path

import numpy as np

Point = namedtuple("Point", "x y")


def note(folder, text):
    with open(Path(folder) / "reads.txt", "a") as file:
        file.write(f"{text}\n")


class Numbers:
    def __init__(self, length, width=1, seconds=0, notes=None):
        self.length, self.width, self.seconds, self.notes = length, width, seconds, notes

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.notes:
            note(self.notes, index)
        if self.seconds:
            time.sleep(self.seconds * (1 + os.urandom(1)[0] / 256))
        return np.full(self.width, index), index


class Draws(Numbers):
    def __getitem__(self, index):
        super().__getitem__(index)
        return {"python": random.random(), "numpy": np.random.random()}


class Seldom(Numbers):
    def __init__(self, length, how):
        super().__init__(length)
        self.how = how

    def __getitem__(self, index):
        ways = {"python": random.random, "numpy": np.random.random, "peek": lambda: np.random.get_state()[1][0]}
        return float(ways[self.how]()) if index % 100 == 90 else 0.0


class TorchDraws(Numbers):
    def __init__(self, length):
        import torch

        super().__init__(length)
        self.torch = torch

    def __getitem__(self, index):
        return {"torch": self.torch.rand(1, dtype=self.torch.float64), "half": self.torch.tensor(index).bfloat16()}


class Together(Numbers):
    def __init__(self, length, draws=False, notes=None):
        super().__init__(length, notes=notes)
        self.draws = draws

    def __getitems__(self, indices):
        if self.notes:
            note(self.notes, len(indices))
        return [(index, random.random() if self.draws else 0.0) for index in indices]


class Kept(Numbers):
    deterministic = True
    version = "1"


class Structured(Numbers):
    def __getitem__(self, index):
        text = f"<b>{index}</b> 猫\n"
        return {"point": Point(index, 0.5), "text": text, "raw": bytes([index]), 7: (np.complex128(1j), [True])}


class Summed(Numbers):
    @staticmethod
    def collate_fn(samples):
        return sum(index for _, index in samples)


class Faulty(Numbers):
    """Fails at `bad`: always, or only while the file `once` does not exist."""

    def __init__(self, length, bad, how, once=None):
        super().__init__(length)
        self.bad, self.how, self.once = bad, how, once

    def __getitem__(self, index):
        if index in self.bad and not (self.once and os.path.exists(self.once)):
            if self.once:
                Path(self.once).touch()
            if self.how == "segfault":
                ctypes.string_at(0)
            if self.how == "hang":
                time.sleep(1e6)
            if self.how == "exit":
                os._exit(3)
            raise {"raise": ValueError, "outage": TimeoutError}[self.how](f"no luck with {index}")
        return super().__getitem__(index)


class Counting:
    def __init__(self, length, fails_at=None):
        self.length, self.fails_at = length, fails_at

    def __iter__(self):
        for number in range(self.length):
            if number == self.fails_at:
                raise KeyError("the feed broke")
            yield number, random.random()


class Shuffling:
    def __init__(self, dataset):
        self.length = len(dataset)

    def __iter__(self):
        return iter(np.random.permutation(self.length).tolist())


class AddInPlace:
    def __init__(self, amount=1):
        self.amount = amount

    def __call__(self, sample):
        sample["image"] += self.amount
        return sample


class SlowInvert:
    deterministic = True
    version = "1"

    def __init__(self, notes):
        self.notes = notes

    def __call__(self, sample):
        note(self.notes, "invert")
        return {**sample, "image": 255 - sample["image"]}


def as_list(samples):
    return samples


def stack_images(samples):
    return {"image": np.stack([sample["image"] for sample in samples])}


def broken(samples):
    raise RuntimeError("cannot join these")


def unsendable(samples):
    return {"thing": object()}


def double(batch):
    return {**batch, "image": batch["image"] * 2}


def mark_worker(number):
    os.environ["WORKER_MARK"] = str(number)


def read_mark(sample):
    return int(os.environ["WORKER_MARK"])
