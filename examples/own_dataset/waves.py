"""An ordinary dataset, which knows nothing of dataservice."""

import numpy as np


class Waves:
    """Noisy sine waves, labelled with their frequency."""

    def __init__(self, length, frequencies=4):
        self.length, self.frequencies = length, frequencies

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        label = index % self.frequencies
        wave = np.sin(np.arange(64) * (label + 1) * np.pi / 32) + np.random.normal(0, 0.5, 64)
        return wave.astype(np.float32), label
