"""Transforms that choose among other operations."""

from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from dataservice import limits
from dataservice.hashing import Draws
from dataservice.transforms import pixels
from dataservice.transforms.affine import Fill, Matrix, Warp, affine_matrix, middle
from dataservice.transforms.base import Transform
from dataservice.transforms.geometry import Interpolation
from dataservice.transforms.tensor import Share
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

Bins = Annotated[int, Field(ge=2, le=1 << 20)]

_ENHANCEMENTS = {
    "Brightness": pixels.brightness,
    "Color": pixels.saturation,
    "Contrast": pixels.contrast,
    "Sharpness": pixels.sharpness,
}
_MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
OPERATIONS = ("Identity", *_MOVES, *_ENHANCEMENTS, "Posterize", "Solarize", "AutoContrast", "Equalize")


class _Strongest(NamedTuple):
    shear: float
    degrees: float
    enhancement: float
    dropped_bits: int


class _Policy(Transform):
    """The operations that RandAugment and TrivialAugment share."""

    strongest: ClassVar[_Strongest]

    def __init__(self, interpolation: Interpolation, fill: Fill) -> None:
        self.name = type(self).__name__
        self.warp = Warp(self.name, interpolation, fill)

    def longest_shift(self, side: int) -> float:
        raise NotImplementedError

    def apply_one(self, sample: Any, strength: float, draws: Draws) -> Any:
        operation = OPERATIONS[draws.integer(len(OPERATIONS))]
        return self.apply(sample, operation, -strength if draws.integer(2) else strength)

    def apply(self, sample: Any, operation: str, strength: float) -> Any:
        """Apply one of `OPERATIONS` at a strength from -1 to 1. Those that have no direction ignore its sign."""
        if operation not in _MOVES:
            return pixels.recolored(self.name, sample, lambda image: self._recolor(image, operation, strength))
        image = pixels.pixels_of(self.name, sample)
        return self.warp(sample, image, self._matrix(image, operation, strength))

    def _matrix(self, image: Array, operation: str, strength: float) -> Matrix:
        match operation:
            case "ShearX":
                return 1, -strength * self.strongest.shear, 0, 0, 1, 0
            case "ShearY":
                return 1, 0, 0, -strength * self.strongest.shear, 1, 0
            case "TranslateX":
                return 1, 0, int(strength * self.longest_shift(image.shape[1])), 0, 1, 0
            case "TranslateY":
                return 1, 0, 0, 0, 1, int(strength * self.longest_shift(image.shape[0]))
        return affine_matrix(middle(image), -strength * self.strongest.degrees)

    def _recolor(self, image: Array, operation: str, strength: float) -> Array:
        match operation:
            case "Identity":
                return image
            case "Posterize":
                return pixels.posterize(image, 8 - round(abs(strength) * self.strongest.dropped_bits))
            case "Solarize":
                return pixels.solarize(image, 255 - 255 * abs(strength))
            case "AutoContrast":
                return pixels.autocontrast(image)
            case "Equalize":
                return pixels.equalize(image)
        return _ENHANCEMENTS[operation](image, 1 + strength * self.strongest.enhancement)


class RandAugment(_Policy):
    """Applies `num_ops` operations, each drawn from torchvision's fourteen, at one strength.

    The strength is step `magnitude`, counted from 0, of `num_magnitude_bins`. Shears, shifts and turns use
    `interpolation`, and put `fill` outside the image: one number, or one for each channel.
    """

    strongest = _Strongest(shear=0.3, degrees=30, enhancement=0.9, dropped_bits=4)

    def __init__(
        self,
        num_ops: Annotated[int, Field(ge=0, le=limits.TRANSFORMS)] = 2,
        magnitude: Annotated[int, Field(ge=0)] = 9,
        num_magnitude_bins: Bins = 31,
        interpolation: Interpolation = "nearest",
        fill: Fill = None,
    ) -> None:
        super().__init__(interpolation, fill)
        if magnitude >= num_magnitude_bins:
            raise ConfigError(f"magnitude is {magnitude}; it must be less than num_magnitude_bins={num_magnitude_bins}")
        self.count, self.strength = num_ops, magnitude / (num_magnitude_bins - 1)

    def longest_shift(self, side: int) -> float:
        return 150 / 331 * side

    def __call__(self, sample: Any, draws: Draws) -> Any:
        for _ in range(self.count):
            sample = self.apply_one(sample, self.strength, draws)
        return sample


class TrivialAugmentWide(_Policy):
    """Applies one operation, drawn from torchvision's fourteen, at one of `num_magnitude_bins` random strengths.

    Shears, shifts and turns use `interpolation`, and put `fill` outside the image: one number, or one for each channel.
    """

    strongest = _Strongest(shear=0.99, degrees=135, enhancement=0.99, dropped_bits=6)

    def __init__(
        self, num_magnitude_bins: Bins = 31, interpolation: Interpolation = "nearest", fill: Fill = None
    ) -> None:
        super().__init__(interpolation, fill)
        self.bins = num_magnitude_bins

    def longest_shift(self, side: int) -> float:
        return 32

    def __call__(self, sample: Any, draws: Draws) -> Any:
        return self.apply_one(sample, draws.integer(self.bins) / (self.bins - 1), draws)


class RandomApply(Transform):
    """With probability `p`, applies all of `transforms` in order; otherwise none of them."""

    def __init__(self, transforms: Annotated[list[Transform], Field(min_length=1)], p: Share = 0.5) -> None:
        self.transforms, self.p = transforms, p
        self.runs_user_code = any(transform.runs_user_code for transform in transforms)
        self.needs_channels_last = any(transform.needs_channels_last for transform in transforms)
        self.count: int = sum(part.count if isinstance(part, RandomApply) else 1 for part in transforms)
        limits.check("the number of transforms within RandomApply", self.count, limits.TRANSFORMS)

    def __call__(self, sample: Any, draws: Draws) -> Any:
        if draws.uniform() < self.p:
            for transform in self.transforms:
                sample = transform(sample, Draws(draws.key()))
        return sample
