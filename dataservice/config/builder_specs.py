"""What LiBai's builders mean, as loader specs with their dataset inline. Configs and Python calls both come here."""

import inspect
from collections.abc import Callable
from typing import Any

from dataservice.config import live
from dataservice.config.code import Code
from dataservice.config.naming import as_spec, builtin, target_key
from dataservice.config.registry import is_import_path
from dataservice.config.specs import Component, LoaderOptions, parse, unknown
from dataservice_client.errors import ConfigError

Arguments = dict[str, Any]

PROCESS_OPTIONS = {
    *("num_workers", "persistent_workers", "prefetch_factor", "timeout", "multiprocessing_context", "in_order"),
    *("pin_memory", "pin_memory_device", "use_shared_memory", "use_buffer_reader", "return_list"),
}
"""torch's and Paddle's settings for a loader's own processes. A server has pools instead."""

_SAME = {
    "build_nlp_train_loader": "build_image_train_loader",
    "build_nlp_test_loader": "build_image_test_loader",
    "build_nlp_train_val_test_loader": "build_train_valid_test_loader",
}
_PARTS = ("train", "valid", "test")


def builder_name(target: Any) -> str | None:
    """Return the builder that a function or a name means: ours, or LiBai's."""
    path = (
        target if isinstance(target, str) else f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"
    )
    module, _, name = path.replace(":", ".").rpartition(".")
    name = _SAME.get(name, name)
    return name if name in _BUILDERS and module.partition(".")[0] in ("", "dataservice", "libai") else None


def loaders_of(builder: str, arguments: Arguments, code: Code | None = None) -> list[Arguments]:
    """Return the loaders that a call of `builder` stands for. An argument of None is left at its default."""
    given = {name: value for name, value in arguments.items() if value is not None}
    own = set(inspect.signature(_BUILDERS[builder]).parameters) - {"code", "options"}
    known = own | {*LoaderOptions.model_fields, *PROCESS_OPTIONS}
    for name in arguments.keys() - known:
        raise ConfigError(f"{builder}: {unknown('argument', name, known)}")
    if "dataset" not in given:
        raise ConfigError(f"{builder}: the argument 'dataset' is required")
    return _BUILDERS[builder](code or Code(), **given)


def _is_dataset(item: Any) -> bool:
    if isinstance(item, dict):
        return target_key(item) is not None
    is_sample = isinstance(item, tuple | bytes) or hasattr(item, "dtype")
    return not is_sample and (hasattr(item, "__getitem__") or hasattr(item, "__iter__"))


def _datasets(dataset: Any) -> list[Any]:
    """Return one dataset, or each of a list of them. A list of samples is one dataset."""
    if isinstance(dataset, list | tuple) and not dataset:
        raise ConfigError("`dataset` is an empty list")
    several = type(dataset) in (list, tuple) and all(map(_is_dataset, dataset))
    return [
        {"type": live.hold(one)} if isinstance(one, list | tuple) else one
        for one in (dataset if several else [dataset])
    ]


def _joined(datasets: list[Any], weights: Any = None, num_samples: int | None = None, mixer: Any = None) -> Any:
    if weights is not None:
        if mixer is not None:
            raise ConfigError("give `weights` or `dataset_mixer`, not both")
        if not hasattr(weights, "__len__") or len(weights) != len(datasets):
            raise ConfigError(f"`weights` needs one number for each of the {len(datasets)} datasets, not {weights!r}")
        return {"type": "Mix", "args": {"datasets": datasets, "weights": as_spec(weights), "num_samples": num_samples}}
    if num_samples is not None:
        raise ConfigError("`num_samples` is the length of a weighted mix; give `weights` too")
    if len(datasets) == 1:
        return datasets[0]
    if mixer is None:
        return {"type": "Concat", "args": {"datasets": datasets}}
    # A user's class gets its arguments built only from this form of a spec.
    children = [parse(Component, as_spec(dataset)) for dataset in datasets]
    if any(isinstance(child.args, list) for child in children):
        raise ConfigError("the datasets of a `dataset_mixer` need their arguments by name")
    return {"type": as_spec(mixer), "args": [{"_target_": child.type, **dict(child.args)} for child in children]}


def _one_size(name: str, batch_size: int | None, own: int | None) -> int:
    if None not in (batch_size, own) and batch_size != own:
        raise ConfigError(f"batch_size={batch_size} and {name}={own} mean the same; give one")
    return next((size for size in (own, batch_size) if size is not None), 1)


def _with_sampler(code: Code, loader: Arguments, sampler: Any, consumed_samples: int = 0) -> Arguments:
    """Fill in a sampler as LiBai does. One that takes `micro_batch_size` makes the batches."""
    spec = parse(Component, sampler) if isinstance(sampler, str) or target_key(sampler) else None
    takes: tuple[str, ...] = ()
    if spec is None:
        ours = builtin(type(sampler))
        batches = hasattr(sampler, "micro_batch_size")
    else:
        takes, ours = _parameters(code, spec.type), builtin(spec.type)
        batches = "micro_batch_size" in takes
    if consumed_samples and "consumed_samples" not in takes:
        raise ConfigError("`consumed_samples` needs a lazy sampler that takes it; or resume with load_state_dict")
    if spec is not None and isinstance(spec.args, dict):
        filled = {"consumed_samples": consumed_samples} if consumed_samples else {}
        if batches and not ours:
            usual = {"consumed_samples": 0, "seed": loader.get("seed", 0)}
            filled = {name: value for name, value in usual.items() if name in takes and name not in spec.args} | filled
            filled["micro_batch_size"] = loader["batch_size"]
        sampler = {"type": spec.type, "args": spec.args | filled}
    return loader | ({"batch_sampler": sampler, "batch_size": 1} if batches and not ours else {"sampler": sampler})


def _parameters(code: Code, name: str) -> tuple[str, ...]:
    if ours := builtin(name):
        return ("consumed_samples",) if ours[1] == "CyclicSampler" else ()
    if not is_import_path(name) and not name.startswith(live.PREFIX):
        return ()
    try:
        target = live.find(name) if name.startswith(live.PREFIX) else code.load(name)
        return tuple(inspect.signature(target).parameters) if callable(target) else ()
    except Exception as error:  # Importing user code may raise anything.
        raise ConfigError(f"cannot import the sampler {name!r}: {type(error).__name__}: {error}") from error


def _train(
    code: Code,
    dataset: Any,
    batch_size: int | None = None,
    train_batch_size: int | None = None,
    test_batch_size: int | None = None,
    sampler: Any = None,
    weights: Any = None,
    num_samples: int | None = None,
    dataset_mixer: Any = None,
    consumed_samples: int = 0,
    mixup_func: Any = None,
    endless: bool = True,
    **options: Any,
) -> list[Arguments]:
    loader = options | {
        "dataset": _joined(_datasets(dataset), weights, num_samples, dataset_mixer),
        "batch_size": _one_size("train_batch_size", batch_size, train_batch_size),
    }
    if mixup_func is not None:
        # timm's and flowvision's class take two arguments, not a batch. Ours has their settings.
        if (field := target_key(mixup_func)) and str(mixup_func[field]).endswith((".Mixup", ":Mixup")):
            theirs = str(mixup_func[field]).startswith(("timm.", "flowvision."))
            mixup_func = {**mixup_func, field: "Mixup"} if theirs else mixup_func
        loader["batch_transforms"] = [*options.get("batch_transforms", []), mixup_func]
    if sampler is None and endless and weights is None and "batch_sampler" not in options:
        sampler = {"type": "CyclicSampler", "args": {"shuffle": loader.pop("shuffle", True)}}
    if sampler is not None:
        return [_with_sampler(code, loader, sampler, consumed_samples)]
    if consumed_samples:
        raise ConfigError("`consumed_samples` needs the endless sampler; resume this loader with load_state_dict")
    return [{"shuffle": "batch_sampler" not in options} | loader]


def _test(
    code: Code,
    dataset: Any,
    batch_size: int | None = None,
    test_batch_size: int | None = None,
    sampler: Any = None,
    weights: Any = None,
    **options: Any,
) -> list[Arguments]:
    loader = options | {
        "dataset": _joined(_datasets(dataset), weights),
        "batch_size": _one_size("test_batch_size", batch_size, test_batch_size),
    }
    return [loader if sampler is None else _with_sampler(code, loader, sampler)]


def _ratios(splits: Any, count: int) -> list[list[float]]:
    """Return three ratios for each dataset."""
    nested = isinstance(splits, list | tuple) and all(isinstance(one, list | tuple) for one in splits)
    each = list(splits) if nested else [splits] * count
    if len(each) != count or not all(isinstance(one, list | tuple) and 1 <= len(one) <= 3 for one in each):
        raise ConfigError(
            f"`splits` is up to three ratios, or such a list for each of the {count} datasets, not {splits!r}"
        )
    return [[*one, 0, 0][:3] for one in each]


def _three_way(
    code: Code,
    dataset: Any,
    splits: Any = (0.8, 0.2, 0),
    batch_size: int | None = None,
    train_batch_size: int | None = None,
    test_batch_size: int | None = None,
    sampler: Any = None,
    train_sampler: Any = None,
    test_sampler: Any = None,
    weights: Any = None,
    train_val_test_num_samples: Any = None,
    dataset_mixer: Any = None,
    consumed_samples: int = 0,
    mixup_func: Any = None,
    endless: bool = True,
    split_seed: int = 0,
    split_shuffle: bool = True,
    stratify: Any = False,
    **options: Any,
) -> list[Arguments]:
    datasets = _datasets(dataset)
    ratios = _ratios(splits, len(datasets))
    if weights is not None and len(weights) == 1 == len(datasets):
        weights = None  # LiBai asks for a weight even when there is nothing to mix.
    how = {"seed": split_seed, "stratify": stratify, "shuffle": split_shuffle}
    parts = [
        [
            {
                "type": "Split",
                "args": {"dataset": one, "ratios": own, "part": part, **how},
            }
            for one, own in zip(datasets, ratios, strict=True)
        ]
        for part in range(len(_PARTS))
    ]
    train = _train(
        code,
        parts[0],
        batch_size if train_batch_size is None else train_batch_size,
        sampler=sampler if train_sampler is None else train_sampler,
        weights=weights,
        num_samples=next(iter(train_val_test_num_samples or ()), None) if weights is not None else None,
        dataset_mixer=dataset_mixer,
        consumed_samples=consumed_samples,
        mixup_func=mixup_func,
        endless=endless,
        **options,
    )
    # Evaluation sees each of its samples once, so it is neither weighted nor cut short.
    shared = {name: value for name, value in options.items() if name not in ("shuffle", "drop_last", "batch_sampler")}
    size = next((size for size in (test_batch_size, batch_size, train_batch_size) if size is not None), None)
    others = [
        _test(code, _joined(part, mixer=dataset_mixer), size, sampler=test_sampler, **shared) for part in parts[1:]
    ]
    return train + others[0] + others[1]


_BUILDERS: dict[str, Callable[..., list[Arguments]]] = {
    "build_image_train_loader": _train,
    "build_image_test_loader": _test,
    "build_train_valid_test_loader": _three_way,
}
