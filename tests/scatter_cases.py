"""Cases of slice_scatter with NumPy's results. `out` is null where the case must be refused."""

import json
from pathlib import Path

import numpy as np

CASES = json.loads((Path(__file__).parent / "vectors/slice_scatter.json").read_text())
REGION = ("axes", "starts", "ends", "strides")
# NumPy casts these in silence.
LOSSY = {
    "mismatch-int64-gets-float32": "not an integer",
    "mismatch-uint8-gets-int64": "300.*uint8.*0 to 255",
    "mismatch-bool-gets-int64": "2.*bool",
    "mismatch-float32-gets-complex64": "imaginary",
}


def array(dtype, shape, data):
    values = [complex(*pair) for pair in data] if dtype.startswith("complex") else data
    return np.array(values, dtype).reshape(shape)


def expected(case):
    if case["out"] is None or case["id"] in LOSSY:
        return None
    return array(case["x"]["dtype"], case["x"]["shape"], case["out"])


def torch_form(case):
    """Return the case's dim, start, end and step, if it has one axis."""
    if all(len(case[name]) == 1 for name in REGION):
        return dict(zip(("dim", "start", "end", "step"), (case[name][0] for name in REGION), strict=True))
    return None
