"""Times each built-in image transform, and the default collate, against torchvision's fastest form of it.

    python benchmarks/transforms.py [--peer-python PYTHON] [--image FILE] [--only TEXT]

Figures are CPU microseconds for one image on one thread, the best of several rounds. Each side starts from a decoded
image in its own form, and works as its loader does: torchvision on one sample at a time, and dataservice on a batch
where it fuses geometry or finishes in the client. Both keep a batch's outputs until it is complete; stacking them is
not counted for torchvision, unless it mixes them. Its column is the best of the original transforms on PIL images,
and of v2 on PIL images and on tensors in either memory layout.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

Spec = tuple[str, dict[str, Any]]
SIZES = {(32, 32): 256, (224, 224): 32, (375, 500): 16, (1500, 2000): 4}  # Height and width: batch size.
ROUNDS, ROUND_SECONDS, RANDOM_SAMPLES = 3, 0.01, 56
FLOATS: list[Spec] = [("ToTensor", {}), ("Normalize", {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]})]
JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4}
AFFINE = {"degrees": 15, "translate": [0.1, 0.1], "scale": [0.9, 1.1], "shear": 5}


def cases(height: int) -> dict[str, list[Spec]]:
    """The pipelines for images of this height."""
    side = 224 if height > 224 else height * 7 // 8
    crop: list[Spec] = [("RandomResizedCrop", {"size": side}), ("RandomHorizontalFlip", {})]
    single: dict[str, dict[str, Any]] = {
        "Resize": {"size": side},
        "Resize, bicubic": {"size": side, "interpolation": 3},
        "Resize, nearest": {"size": side, "interpolation": 0},
        "CenterCrop": {"size": side},
        "RandomCrop, padded": {"size": side, "padding": 4},
        "RandomResizedCrop": {"size": side},
        "Pad": {"padding": 4},
        "RandomHorizontalFlip": {"p": 1},
        "RandomVerticalFlip": {"p": 1},
        "PILToTensor": {},
        "ToTensor": {},
        "RandomRotation": {"degrees": 30},
        "RandomRotation, bilinear": {"degrees": 30, "interpolation": 2},
        "RandomAffine": AFFINE,
        "RandomAffine, bicubic": {**AFFINE, "interpolation": 3},
        "ColorJitter": JITTER,
        "ColorJitter, with hue": {**JITTER, "hue": 0.1},
        "Grayscale": {},
        "GaussianBlur": {"kernel_size": 23},
        "RandAugment": {},
        "RandAugment, bicubic": {"interpolation": 3},
        "TrivialAugmentWide": {},
    }
    return {
        **{title: [(title.partition(",")[0], args)] for title, args in single.items()},
        "RandomApply of Grayscale": [
            ("RandomApply", {"transforms": [("Grayscale", {"num_output_channels": 3})], "p": 1})
        ],
        "ToTensor, Normalize": FLOATS,
        "ToTensor, Mixup": [("ToTensor", {}), ("Mixup", {"mixup_alpha": 0.8})],
        "ToTensor, CutMix": [("ToTensor", {}), ("Mixup", {"mixup_alpha": 0, "cutmix_alpha": 1.0})],
        "ToTensor, RandomErasing": [("ToTensor", {}), ("RandomErasing", {"p": 1, "value": "random"})],
        "Resize, CenterCrop, PILToTensor": [
            ("Resize", {"size": side * 8 // 7}),
            ("CenterCrop", {"size": side}),
            ("PILToTensor", {}),
        ],
        "RandomResizedCrop, flip, PILToTensor": [*crop, ("PILToTensor", {})],
        "The timm recipe": [
            ("RandomResizedCrop", {"size": side, "interpolation": 3}),
            ("RandomHorizontalFlip", {}),
            ("RandAugment", {}),
            *FLOATS,
            ("RandomErasing", {"p": 0.25, "value": "random"}),
            ("Mixup", {"mixup_alpha": 0.8, "cutmix_alpha": 1.0}),
        ],
    }


def picture(path: str | None, size: tuple[int, int]) -> Image.Image:
    """The file at `size`, or else smooth colours with some grain."""
    if path:
        return Image.open(path).convert("RGB").resize(size[::-1])
    rng = np.random.default_rng(0)
    smooth = Image.fromarray(rng.integers(20, 220, (8, 8, 3), np.uint8)).resize(size[::-1], Image.Resampling.BILINEAR)
    return Image.fromarray(np.asarray(smooth) + rng.integers(0, 16, (*size, 3), np.uint8))


def cost(run: Callable[[int], object], per_call: int, at_least: int = 1, beat: float = float("inf")) -> float:
    """Microseconds for one sample. Every round repeats the same numbered calls; it gives up far above `beat`."""
    run(0)
    best, calls = float("inf"), 0
    for _ in range(ROUNDS):
        start, done = time.process_time(), 0
        while done < calls or (
            not calls and (done * per_call < at_least or time.process_time() - start < ROUND_SECONDS)
        ):
            run(done)
            done += 1
        calls, best = done, min(best, (time.process_time() - start) / (done * per_call) * 1e6)
        if best > 2 * beat:
            break
    return best


def ours(specs: list[Spec], image: Image.Image, count: int) -> Callable[[int], object]:
    import pkgutil

    from dataservice import hashing
    from dataservice.config.builtin import BUILTIN
    from dataservice.transforms.base import BatchTransform, Finishing
    from dataservice.transforms.fused import Geometric, fuse
    from dataservice.transforms.tensor import PILToTensor, ToTensor
    from dataservice_client.buffers import Buffers
    from dataservice_client.finish import finish

    types = BUILTIN["transform"] | BUILTIN["batch_transform"]

    def made(name: str, args: dict[str, Any]) -> Any:
        if name == "RandomApply":
            args = {**args, "transforms": [made(*spec) for spec in args["transforms"]]}
        return pkgutil.resolve_name(types[name])(**args)

    parts = [made(*spec) for spec in specs]
    geometric = [part for part in parts if isinstance(part, Geometric)]
    finishing = [part for part in parts if isinstance(part, Finishing | BatchTransform)]
    plain = [part for part in parts if part not in geometric + finishing and not isinstance(part, PILToTensor)]
    to_tensor = any(isinstance(part, PILToTensor | ToTensor) for part in parts)
    pixels, allocate, labels = np.asarray(image), Buffers().array, np.arange(count)

    def render(steps: list[Any], channels_first: bool, sources: Any, offsets: Any, keys: Any) -> Any:
        (fused,) = fuse(steps, channels_first)
        sizes = np.tile(sources.shape[-3:-1], (count, 1))
        plan = fused.plan(sizes, [hashing.derive(keys, at) for at in range(len(steps))])
        out = allocate((count, *plan.shape(0, 3)), np.uint8)
        plan.render_many(sources.reshape(-1), offsets, 3, out)
        return out

    def run(call: int) -> Any:
        keys = hashing.derive(call, labels)
        batch: Any = [pixels] * count
        if geometric or (to_tensor and not plain):
            batch = render(geometric, to_tensor and not plain, pixels, labels * 0, keys)
        for part in plain:
            for row, key in enumerate(keys.tolist()):
                batch[row] = part(batch[row], hashing.Draws(key))
        if plain and to_tensor:
            batch = render([], True, batch, labels * batch[0].size, keys)
        steps = [
            part.step(batch.shape, keys)
            if isinstance(part, Finishing)
            else part.step((batch, labels), hashing.Draws(call))
            for part in finishing
        ]
        return finish((batch, labels), steps, allocate)

    return run


def theirs(specs: list[Spec], image: Image.Image, count: int) -> list[Callable[[int], object]]:
    """Every way that torchvision has to make a batch's samples. Some refuse some pipelines."""
    import torch
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    def made(module: Any, name: str, args: dict[str, Any]) -> Any:
        if module is v2 and name == "ToTensor":
            return v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
        if name == "RandomApply":
            args = {**args, "transforms": [made(module, *spec) for spec in args["transforms"]]}
        if "interpolation" in args:
            args = {
                **args,
                "interpolation": v1.InterpolationMode(
                    {0: "nearest", 2: "bilinear", 3: "bicubic"}[args["interpolation"]]
                ),
            }
        return getattr(module, name)(**args)

    kinds = {"mixup_alpha": v2.MixUp, "cutmix_alpha": v2.CutMix}
    alphas = specs[-1][1] if specs[-1][0] == "Mixup" else {}
    mixes = [kinds[name](alpha=alpha, num_classes=1000) for name, alpha in alphas.items() if alpha]

    def runner(module: Any, source: Any) -> Callable[[int], object]:
        parts = [made(module, name, args) for name, args in specs if name != "Mixup"]

        def sample() -> Any:
            value = source
            for part in parts:
                value = part(value)
            # A crop or a new layout of a tensor is a view, whose cost falls on the copy into the batch.
            lazy = isinstance(value, torch.Tensor) and value.data_ptr() in span
            return value.clone(memory_format=torch.contiguous_format) if lazy else value

        def run(call: int) -> Any:
            torch.default_generator.manual_seed(call)
            batch = [sample() for _ in range(count)]
            return v2.RandomChoice(mixes)(torch.stack(batch), torch.arange(count)) if mixes else batch

        span = range(source.data_ptr(), source.data_ptr() + source.nbytes) if torch.is_tensor(source) else range(0)
        return run

    interleaved = v2.functional.pil_to_tensor(image)
    tensors = [interleaved] if specs[0][0] in ("PILToTensor", "ToTensor") else [interleaved, interleaved.contiguous()]
    return [runner(v1, image), *(runner(v2, source) for source in (*tensors, image))]


def collate_cases(tensor: Callable[[Any], Any]) -> dict[str, list[Any]]:
    row = np.zeros(16, np.float32)
    return {
        "(array, int)": [(row.copy(), at) for at in range(256)],
        "(tensor, int)": [(tensor(row.copy()), at) for at in range(256)],
        "dict of array, int, float, str": [{"x": row.copy(), "y": at, "w": 0.5, "id": "a"} for at in range(256)],
        "(3×224×224 float tensor, int)": [(tensor(np.ones((3, 224, 224), np.float32)), at) for at in range(64)],
    }


def measure(peer: bool, path: str | None, only: str) -> dict[str, float]:
    import torch

    torch.set_num_threads(1)
    if peer:
        collate: Any = torch.utils.data.default_collate
    else:
        import cv2

        from dataservice.transforms.collate import DefaultCollate

        cv2.setNumThreads(0)
        collate = DefaultCollate()
    costs = {}
    for size, count in SIZES.items():
        image = picture(path, size)
        for title, specs in cases(size[0]).items():
            if only not in (name := f"{title} | {size[0]}×{size[1]}"):
                continue
            samples = RANDOM_SAMPLES if "Augment" in str(specs) or "Mixup" in str(specs) else 1
            best = float("inf")
            for run in theirs(specs, image, count) if peer else [ours(specs, image, count)]:
                with contextlib.suppress(*(ValueError, TypeError, NotImplementedError) if peer else ()):
                    best = min(best, cost(run, count, samples, best))
            costs[name] = best
    for title, batch in collate_cases(torch.from_numpy).items():
        if only in (name := f"Default collate | {title}"):
            costs[name] = cost(lambda _, batch=batch: collate(batch), len(batch))
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has torchvision")
    parser.add_argument("--image", help="a photo to use instead of generated pixels")
    parser.add_argument("--only", default="", help="time only the rows that contain this text")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(measure(True, options.image, options.only)))
        return
    command = [options.peer_python, __file__, *sys.argv[1:], "--as-peer"]
    peer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    own = measure(False, options.image, options.only)
    print("| Transform | Input | dataservice, µs | torchvision, µs | Speed-up |\n|---|---|--:|--:|--:|")
    for name in sorted(own, key=lambda name: name.partition(" |")[0]):
        print(f"| {name} | {own[name]:,.2f} | {peer[name]:,.2f} | {peer[name] / own[name]:.1f}× |")


if __name__ == "__main__":
    main()
