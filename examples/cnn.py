"""The small network and the transforms that the image examples share."""

from torch import nn

MEAN, STD = [0.49, 0.48, 0.45], [0.25, 0.24, 0.26]
_SCALE = [{"type": "Resize", "args": {"size": 32}}, {"type": "CenterCrop", "args": {"size": 32}}]
_AUGMENT = [{"type": "RandomCrop", "args": {"size": 32, "padding": 4}}, {"type": "RandomHorizontalFlip"}]
_FINISH = [{"type": "ToTensor"}, {"type": "Normalize", "args": {"mean": MEAN, "std": STD}}]
TRAIN_TRANSFORMS, TEST_TRANSFORMS = _SCALE + _AUGMENT + _FINISH, _SCALE + _FINISH


def small_cnn(classes):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64), nn.Flatten(), nn.Linear(64 * 4 * 4, classes))
