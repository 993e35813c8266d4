"""DBNet's target maps."""

from typing import Annotated, Any, Literal

import cv2
import numpy as np
import pyclipper
from numba.types import float32, float64, int32
from numpy.typing import NDArray
from pydantic import Field

from dataservice.hashing import Draws
from dataservice.transforms.base import Transform
from dataservice.transforms.compiling import entry, given
from dataservice.transforms.ocr.regions import Points, Regions, buffers, pixels_of
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

Ratio = Annotated[float, Field(ge=0, lt=1)]
Level = Annotated[float, Field(ge=0, le=1)]


def _filled(shape: tuple[int, ...], value: float) -> Array:
    plane = buffers.array(shape[:2], np.float32)
    plane.fill(value)
    return plane


def _areas_and_offsets(points: Points, shrink_ratio: float) -> tuple[list[float], list[float]]:
    """Return each polygon's area, and the distance that it is shrunk or grown by."""
    edges = np.concatenate([points[:, 1:], points[:, :1]], axis=1) - points
    areas = np.abs((points[..., 0] * edges[..., 1] - points[..., 1] * edges[..., 0]).sum(axis=1)) / 2
    perimeters = np.hypot(edges[..., 0], edges[..., 1]).sum(axis=1)
    return areas.tolist(), (areas * (1 - shrink_ratio**2) / np.maximum(perimeters, 1e-9)).tolist()


def _offset(polygon: Points, distance: float) -> NDArray[np.int32] | None:
    """Return the polygon grown by `distance`, or its first piece, or None if nothing is left."""
    clipper = pyclipper.PyclipperOffset()
    clipper.AddPath(polygon.astype(np.int64).tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
    pieces = clipper.Execute(distance)
    return np.array(pieces[0], np.int32) if pieces else None


@entry(float32[:, ::1], given(float64, 2), given(int32, 2), float64, float64, float64)
def _draw_border(plane: Array, polygon: Points, grown: Array, reach: float, low: float, high: float) -> None:
    """Raise the pixels near each edge from `low`, at `reach` away, to `high`, on it."""
    for edge in range(len(polygon)):
        (ax, ay), (bx, by) = polygon[edge - 1], polygon[edge]
        left = max(0, grown[:, 0].min(), int(min(ax, bx) - reach))
        right = min(plane.shape[1] - 1, grown[:, 0].max(), int(max(ax, bx) + reach)) + 1
        top = max(0, grown[:, 1].min(), int(min(ay, by) - reach))
        bottom = min(plane.shape[0] - 1, grown[:, 1].max(), int(max(ay, by) + reach)) + 1
        dx, dy, start = np.float32(bx - ax), np.float32(by - ay), np.float32(left - ax)
        length = dx * dx + dy * dy
        peak, slope = np.float32(high), np.float32((high - low) / reach)
        for y in range(top, bottom):
            row, v = plane[y, left : max(left, right)], np.float32(y - ay)
            for x in range(len(row)):
                u = start + np.float32(np.int32(x))
                to_a, to_b, across = u * u + v * v, (u - dx) * (u - dx) + (v - dy) * (v - dy), u * dy - v * dx
                # As in DBNet, the nearer end counts outside the circle that has the edge for its diameter.
                squared = across * across / length if to_a + to_b <= length > 0 else min(to_a, to_b)
                row[x] = max(row[x], peak - slope * np.sqrt(squared))


class MakeBorderMap(Transform):
    """Adds `threshold_map` and `threshold_mask`, float32 H×W, for the regions that are not ignored.

    Each polygon is grown by D = area × (1 − `shrink_ratio`²) / perimeter, and the mask is 1 there. The map is
    `thresh_max` on the outline, and falls to `thresh_min` at D from it.
    """

    deterministic = True

    def __init__(self, shrink_ratio: Ratio = 0.4, thresh_min: Level = 0.3, thresh_max: Level = 0.7) -> None:
        if thresh_min > thresh_max:
            raise ConfigError(f"thresh_min={thresh_min} is above thresh_max={thresh_max}")
        self.shrink_ratio, self.low, self.high = shrink_ratio, float(thresh_min), float(thresh_max)

    def __call__(self, sample: Any, draws: Draws) -> Any:
        shape, regions = pixels_of(sample).shape, Regions.of(sample, required=True)
        plane, mask = _filled(shape, self.low), _filled(shape, 0)
        points = regions.points[~regions.ignored]
        for polygon, area, distance in zip(points, *_areas_and_offsets(points, self.shrink_ratio), strict=True):
            if area > 0 and (grown := _offset(polygon, distance)) is not None:
                cv2.fillPoly(mask, [grown], 1)
                _draw_border(plane, polygon, grown, distance, self.low, self.high)
        return {**sample, "threshold_map": plane, "threshold_mask": mask}


class MakeShrinkMap(Transform):
    """Adds `shrink_map`, 1 on shrunk text, and `shrink_mask`, 0 on ignored text, both float32 H×W.

    Polygons are clipped to the image. One with a side under `min_text_size`, or that vanishes, becomes ignored. With
    `shrink_type` "pyclipper" the rest shrink by area × (1 − `shrink_ratio`²) / perimeter; with "py", to that ratio.
    """

    deterministic = True

    def __init__(
        self,
        min_text_size: Annotated[float, Field(ge=0)] = 8,
        shrink_ratio: Ratio = 0.4,
        shrink_type: Literal["pyclipper", "py"] = "pyclipper",
    ) -> None:
        self.min_text_size, self.shrink_ratio, self.shrink_type = min_text_size, shrink_ratio, shrink_type

    def _shrunk(self, polygon: Points, distance: float) -> NDArray[np.int32] | None:
        if self.shrink_type == "pyclipper":
            return _offset(polygon, -distance)
        centre = np.unique(polygon, axis=0).mean(axis=0)
        return np.asarray(centre + (polygon - centre) * self.shrink_ratio, np.int32)

    def __call__(self, sample: Any, draws: Draws) -> Any:
        shape, regions = pixels_of(sample).shape, Regions.of(sample, required=True)
        plane, mask = _filled(shape, 0), _filled(shape, 1)
        points = np.minimum(np.maximum(regions.points, 0), (shape[1] - 1, shape[0] - 1))
        ignored = regions.ignored | ((points.max(axis=1) - points.min(axis=1)).min(axis=1) < self.min_text_size)
        for row, (area, distance) in enumerate(zip(*_areas_and_offsets(points, self.shrink_ratio), strict=True)):
            if ignored[row] or area < 1 or (shrunk := self._shrunk(points[row], distance)) is None:
                ignored[row] = True
                cv2.fillPoly(mask, [points[row].astype(np.int32)], 0)
            else:
                cv2.fillPoly(plane, [shrunk], 1)
        return {**Regions(points, ignored).into(sample), "shrink_map": plane, "shrink_mask": mask}
