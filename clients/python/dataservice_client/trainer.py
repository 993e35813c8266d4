"""Adapters for training frameworks: Hugging Face's `Trainer`, and `OneBehind` for Lightning.

`Trainer` is made on first use, so that importing this module does not import transformers.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from .errors import ConfigError, StateMismatch
from .loader import BaseLoader

_SAVED_AS = "DataPosition"


class OneBehind:
    """Wraps a loader for a consumer that fetches one batch ahead, as Lightning does when there is no length.

    Its state leaves out the last batch fetched. It has no length of its own, so Lightning always does fetch ahead.
    """

    def __init__(self, loader: BaseLoader) -> None:
        self.loader = loader
        self._trained: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        self._trained = self.loader.state_dict()
        for batch in self.loader:
            fetched = self.loader.info
            yield batch
            self._trained = fetched.state
        self._trained = None

    def state_dict(self) -> dict[str, Any]:
        return self._trained or self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._trained = None


class _Batches:
    """A loader without its `set_epoch`: Trainer's count of epochs restarts on a resume if there is no length."""

    def __init__(self, loader: BaseLoader) -> None:
        if loader._framework != "torch":
            raise ConfigError(f"Trainer needs tensors, but {loader!r} gives {loader._framework}; set framework='torch'")
        self.loader, self.dataset = loader, getattr(loader, "dataset", None)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


class _Training(_Batches):
    def updates(self, accumulation: int) -> int | None:
        """Return the optimizer steps in an epoch."""
        try:
            return math.ceil(len(self) / accumulation)
        except TypeError:
            return None


class _Evaluation(_Batches):
    """Tells Accelerate how much of the last step is real, as its own loaders do, so that metrics count no filler."""

    def __init__(self, loader: BaseLoader, accelerator: Any) -> None:
        super().__init__(loader)
        self._accelerator = accelerator
        self.end_of_dataloader, self.remainder = False, -1

    def __iter__(self) -> Iterator[Any]:
        import torch

        loader, accelerator = self.loader, self._accelerator
        loader.set_epoch(0)
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in loader:
                info, processes = loader.info, accelerator.num_processes
                if info._facts["world_size"] != processes:
                    raise ConfigError(
                        f"Trainer gathers from {processes} processes, so {loader!r} must shard among them"
                    )
                mine = torch.tensor([[len(info.valid), int(info.valid.sum())]], device=accelerator.device)
                rows, real = accelerator.gather(mine).T.tolist()
                if len(set(rows)) > 1:
                    raise ConfigError(f"Trainer cannot gather batches of {rows} rows; give {loader!r} tail='pad'")
                self.end_of_dataloader = info.state["finished"]
                self.remainder = sum(real) if sum(real) < sum(rows) else 0
                yield batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)


class _Position:
    """A callback that keeps the loader's state in `trainer_state.json`."""

    saved: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"saved": self.saved}}

    def on_train_begin(self, args: Any, state: Any, control: Any, *, train_dataloader: Any, **_: Any) -> None:
        self.saved = state.stateful_callbacks.setdefault(_SAVED_AS, {}).get("attributes", {}).get("saved")
        if not isinstance(train_dataloader, _Training):
            return
        if not state.global_step or args.ignore_data_skip:
            train_dataloader.loader.set_epoch(int(state.epoch or 0) if state.global_step else 0)
            return
        otherwise = "or set ignore_data_skip=True to start the epoch afresh"
        if self.saved is None:
            raise StateMismatch(f"the checkpoint holds no loader's state; resume from one that does, {otherwise}")
        if (updates := train_dataloader.updates(args.gradient_accumulation_steps)) != self.saved["updates"]:
            raise StateMismatch(
                f"Trainer finds its place by counting steps, and an epoch had {self.saved['updates']} but now has "
                f"{updates}; keep batch size × processes × accumulation as it was, {otherwise}"
            )
        train_dataloader.loader.load_state_dict(self.saved["loader"])

    def on_step_end(self, args: Any, state: Any, control: Any, *, train_dataloader: Any, **_: Any) -> None:
        # Trainer fetches all of a step's batches first, so only now is the last one fetched also the last one trained.
        if isinstance(train_dataloader, _Training):
            updates = train_dataloader.updates(args.gradient_accumulation_steps)
            self.saved = {"loader": train_dataloader.loader.state_dict(), "updates": updates}


class TakesLoaders:
    """Put this before any subclass of transformers' Trainer, as in `class Mine(TakesLoaders, Seq2SeqTrainer)`."""

    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if not hasattr(super(), "get_resumed_dataloader"):
            raise ConfigError("this version of transformers replays batches to resume; upgrade it")
        self.add_callback(_classes()["callback"]())

    def _usual(self) -> Any:
        return super()

    def get_train_dataloader(self: Any) -> Any:
        given = self.train_dataset
        return _Training(given) if isinstance(given, BaseLoader) else self._usual().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Training):
            return dataloader
        return self._usual().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        if isinstance(given, BaseLoader):
            return _Evaluation(given, self.accelerator)
        return self._usual().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self: Any, test_dataset: Any) -> Any:
        if isinstance(test_dataset, BaseLoader):
            return _Evaluation(test_dataset, self.accelerator)
        return self._usual().get_test_dataloader(test_dataset)


@functools.cache
def _classes() -> dict[str, type]:
    import transformers
    from transformers.trainer_callback import ExportableState

    return {
        "callback": type(_SAVED_AS, (_Position, transformers.TrainerCallback, ExportableState), {}),
        "Trainer": type("Trainer", (TakesLoaders, transformers.Trainer), {"__module__": __name__}),
    }


def __getattr__(name: str) -> type:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _classes()[name]
