"""Times JPEG decoding without a cache: whole files by each library, RandomResizedCrop's windows, and the floor.

    python benchmarks/decoding.py JPEG_FOLDER [--tf-python PYTHON]

Figures are CPU microseconds an image, the best of several rounds. The floor is libjpeg-turbo's Huffman decoding down
to the window's last row: a grey decode at 1/8 scale, which does little else, times the share of rows.
"""

import argparse
import io
import math
import pickle
import random
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from dataservice.imaging import Encoded, Window

ROUNDS = 5
TENSORFLOW = """
import pickle, sys, time, tensorflow as tf
jobs, rounds = pickle.load(sys.stdin.buffer)
files, crops = tf.constant([f for f, _ in jobs]), tf.constant([[t, l, b - t, r - l] for _, (t, l, b, r) in jobs])
def step(n, total):
    return n + 1, total + tf.size(tf.io.decode_and_crop_jpeg(files[n], crops[n], channels=3))
@tf.function(autograph=False)
def run():
    return tf.while_loop(lambda n, _: n < len(jobs), step, (0, 0), parallel_iterations=1)
def timed():
    start = time.process_time()
    run()
    return time.process_time() - start
print(min(timed() for _ in range(rounds)) / len(jobs) * 1e6)
"""


def window(height: int, width: int, draws: random.Random) -> Window:
    for _ in range(10):
        area, ratio = height * width * draws.uniform(0.08, 1), (4 / 3) ** draws.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = draws.randint(0, height - rows), draws.randint(0, width - columns)
            return top, left, top + rows, left + columns
    return 0, 0, height, width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tf-python", help="a Python that has TensorFlow")
    arguments = parser.parse_args()
    files = [
        path.read_bytes() for path in sorted(arguments.folder.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")
    ]
    draws = random.Random(0)
    jobs = [(data, window(*Encoded(data).size(), draws)) for data in files * 2]
    progressive = sum("progressive" in Image.open(io.BytesIO(data)).info for data in files)
    print(f"{len(files)} files, {progressive} progressive")
    work: dict[str, Callable[[bytes, Window], Any]] = {
        "Pillow, whole": lambda data, _: np.asarray(Image.open(io.BytesIO(data)).convert("RGB")),
        "OpenCV, whole": lambda data, _: cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR),
        "dataservice, size": lambda data, _: Encoded(data).size(),
        "dataservice, whole": lambda data, _: Encoded(data).decode(),
        "dataservice, window": lambda data, part: Encoded(data).decode(part),
        "Huffman, whole": lambda data, _: simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1),
    }
    best = dict.fromkeys(work, math.inf)
    for _ in range(ROUNDS):
        for name, decode in work.items():
            start = time.process_time()
            for job in jobs:
                decode(*job)
            best[name] = min(best[name], (time.process_time() - start) / len(jobs) * 1e6)
    shares = [part[2] / Encoded(data).size()[0] for data, part in jobs]
    best["Huffman, to the window's end"] = best["Huffman, whole"] * np.average(
        shares, weights=[len(data) for data, _ in jobs]
    )
    if arguments.tf_python:
        command = [arguments.tf_python, "-c", TENSORFLOW]
        peer = subprocess.run(command, input=pickle.dumps((jobs, ROUNDS)), capture_output=True, check=True)
        best["TensorFlow, window"] = float(peer.stdout)
    for name, microseconds in best.items():
        print(f"{name:30}{microseconds:8.1f}")


if __name__ == "__main__":
    main()
