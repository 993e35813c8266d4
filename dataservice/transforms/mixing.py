"""Mixup and CutMix: drawn here, and applied by `dataservice_client.finish`."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dataservice import limits
from dataservice.hashing import Draws
from dataservice.transforms.base import BatchTransform, raw_image_of
from dataservice.transforms.tensor import Share, check_channels_first
from dataservice_client.arrays import as_array
from dataservice_client.errors import ConfigError
from dataservice_client.finish import Step, label_key
from dataservice_client.finish_passes import MAX_SOFT_LABEL_BYTES, check_labels
from dataservice_client.wire import Array

Alpha = Annotated[float, Field(ge=0, le=1e6)]
Classes = Annotated[int, Field(ge=1, le=MAX_SOFT_LABEL_BYTES // 4)]
Mode = Literal["batch", "pair", "elem"]
Box = tuple[int, int, int, int]
_NO_BOX = (0, 0, 0, 0)


def _log_uniform(draws: Draws) -> float:
    return math.log(1 - draws.uniform())


def _log_gamma(shape: float, draws: Draws) -> float:
    """The logarithm of a Gamma draw whose shape is at least 1, by Marsaglia and Tsang's method."""
    mode = shape - 1 / 3
    while True:
        normal = math.sqrt(-2 * _log_uniform(draws)) * math.cos(draws.uniform(0, math.tau))
        cube = (1 + normal / math.sqrt(9 * mode)) ** 3
        if cube > 0 and _log_uniform(draws) < normal**2 / 2 + mode * (1 - cube + math.log(cube)):
            return math.log(mode * cube)


def beta(alpha: float, draws: Draws) -> float:
    """Draw from Beta(alpha, alpha), through the logarithm of its odds so that a small alpha cannot underflow."""
    log_odds = _log_gamma(alpha + 1, draws) - _log_gamma(alpha + 1, draws)
    log_odds += (_log_uniform(draws) - _log_uniform(draws)) / alpha  # Gamma(a) is Gamma(a + 1) × U^(1/a).
    return (1 + math.tanh(log_odds / 2)) / 2


class Mixup(BatchTransform):
    """Mixes each image with the one at the mirrored place in the batch, and their labels to match, as timm does.

    A batch has the fields `image` and `label`, or is an (images, labels) pair. The middle sample of an odd batch is
    not mixed. Labels become float32 rows of `num_classes` weights, smoothed by `label_smoothing`; labels that are
    such rows already are mixed without smoothing. Images keep their dtype.

    With probability `prob`, images are blended by a share from Beta(`mixup_alpha`), or swap a box whose area is a
    share from Beta(`cutmix_alpha`). An alpha of 0 turns that kind off; with both on, `switch_prob` is the chance of
    a box. `cutmix_minmax` instead bounds the box's sides as shares of the image's. `correct_lam` weighs labels by
    the box's area after the image's edge has cut it. `mode` draws once for each "batch", "pair" or "elem".
    """

    def __init__(
        self,
        mixup_alpha: Alpha = 1.0,
        cutmix_alpha: Alpha = 0.0,
        cutmix_minmax: tuple[Share, Share] | None = None,
        prob: Share = 1.0,
        switch_prob: Share = 0.5,
        mode: Mode = "batch",
        correct_lam: bool = True,
        label_smoothing: Share = 0.1,
        num_classes: Classes = 1000,
    ) -> None:
        self.name, cuts = type(self).__name__, bool(cutmix_alpha or cutmix_minmax)
        if not mixup_alpha and not cuts:
            raise ConfigError(f"{self.name}: nothing is mixed; set mixup_alpha, cutmix_alpha or cutmix_minmax")
        if cutmix_minmax and cutmix_minmax[0] > cutmix_minmax[1]:
            raise ConfigError(f"{self.name}: cutmix_minmax is {list(cutmix_minmax)}; put the smaller bound first")
        self.mixup_alpha, self.cutmix_alpha, self.minmax = mixup_alpha, cutmix_alpha, cutmix_minmax
        self.prob, self.cut_prob = prob, switch_prob if mixup_alpha and cuts else float(cuts)
        self.mode, self.correct_lam = mode, correct_lam
        self.label_smoothing, self.num_classes = float(label_smoothing), num_classes

    def step(self, batch: Any, draws: Draws) -> Step:
        shape = self._checked_shape(batch)
        count = shape[0]
        rows = np.arange(count)
        drawn_by = {"batch": rows * 0, "pair": np.minimum(rows, rows[::-1]), "elem": rows}[self.mode]
        drawn = [self._draw(shape, draws) for _ in range(drawn_by.max(initial=0) + 1)]
        blend, own, boxes = (np.array(column)[drawn_by] for column in zip(*drawn, strict=True))
        return {
            "op": "mix",
            "blend": blend.astype(np.float32),
            "own": own.astype(np.float32),
            "boxes": boxes.astype(np.int32),
            "num_classes": self.num_classes,
            "label_smoothing": self.label_smoothing,
        }

    def _array(self, what: str, value: Any) -> Array:
        array = as_array(value)
        if array is None or not array.ndim or array.dtype.kind not in "biuf":
            raise ConfigError(f"{self.name} needs the {what} in one array of numbers, not a {type(value).__name__}")
        return array

    def _checked_shape(self, batch: Any) -> tuple[int, ...]:
        labels, images = self._array("labels", batch[label_key(batch)]), self._array("images", raw_image_of(batch))
        shape: tuple[int, ...] = images.shape
        if self.cut_prob:
            if len(shape) < 3:
                raise ConfigError(f"{self.name} cannot cut a box from samples of shape {shape[1:]}; use mixup_alpha")
            check_channels_first(self.name, shape)
        limits.check("the size of the soft labels in bytes", shape[0] * self.num_classes * 4, MAX_SOFT_LABEL_BYTES)
        if check_labels(labels, shape[0], self.num_classes):
            stray = labels[(labels < 0) | (labels >= self.num_classes)]
            if stray.size:
                raise ConfigError(
                    f"{self.name}: a label is {stray[0]}, outside 0 to {self.num_classes - 1}; check num_classes"
                )
        return shape

    def _draw(self, shape: tuple[int, ...], draws: Draws) -> tuple[float, float, Box]:
        """Return the other image's share of the blend, the own label's weight, and the box."""
        if draws.uniform() >= self.prob:
            return 0.0, 1.0, _NO_BOX
        if draws.uniform() >= self.cut_prob:
            own = beta(self.mixup_alpha, draws)
            return 1 - own, own, _NO_BOX
        height, width = shape[-2:]
        own = 1.0 if self.minmax else beta(self.cutmix_alpha, draws)
        (top, bottom), (left, right) = self._span(height, own, draws), self._span(width, own, draws)
        if self.correct_lam or self.minmax:
            own = 1 - (bottom - top) * (right - left) / max(height * width, 1)
        return 0.0, own, (top, left, bottom, right)

    def _span(self, side: int, own: float, draws: Draws) -> tuple[int, int]:
        if self.minmax:
            least, most = (int(side * share) for share in self.minmax)
            size = least + draws.integer(most - least)
            start = draws.integer(side - size)
            return start, start + size
        centre, half = draws.integer(side), int(side * math.sqrt(1 - own)) // 2
        return max(centre - half, 0), min(centre + half, side)


class CutMix(Mixup):
    """`Mixup` with other defaults: it swaps boxes, and does not blend."""

    def __init__(
        self,
        mixup_alpha: Alpha = 0.0,
        cutmix_alpha: Alpha = 1.0,
        cutmix_minmax: tuple[Share, Share] | None = None,
        prob: Share = 1.0,
        switch_prob: Share = 0.5,
        mode: Mode = "batch",
        correct_lam: bool = True,
        label_smoothing: Share = 0.1,
        num_classes: Classes = 1000,
    ) -> None:
        super().__init__(
            mixup_alpha, cutmix_alpha, cutmix_minmax, prob, switch_prob, mode, correct_lam, label_smoothing, num_classes
        )
