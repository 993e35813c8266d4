"""The built-in components: for each kind, the module that holds each type. Modules load on first use."""

from typing import Literal

Kind = Literal["dataset", "sampler", "transform", "batch_transform", "collate_fn", "worker_init_fn"]

_MODULES: dict[Kind, dict[str, str]] = {
    "dataset": {
        "sources.demo": "Demo",
        "sources.image_folder": "ImageFolder",
        "sources.list_file": "ListFile",
        "sources.cifar": "Cifar10 Cifar100",
        "sources.mnist": "Mnist",
        "sources.arrays": "Arrays",
        "sources.tables": "Parquet Csv",
        "sources.jsonl": "Jsonl",
        "sources.webdataset": "WebDataset",
        "sources.tokens": "Tokens",
        "sources.coco": "Coco",
        "sources.icdar": "ICDAR2015Dataset",
        "sources.simple_dataset": "SimpleDataSet",
        "engine.composition": "Concat Mix Subset Split",
    },
    "sampler": {
        "sampling.samplers": "SequentialSampler RandomSampler SubsetSampler SubsetRandomSampler DistributedSampler",
        "sampling.weighted": "WeightedRandomSampler",
        "sampling.by_class": "PKSampler ClassBalancedSampler",
        "sampling.bucketing": "LengthBucketSampler",
        "sampling.batch_samplers": "BatchSampler DistributedBatchSampler CyclicSampler SingleRoundSampler",
    },
    "transform": {
        "transforms.geometry": "Resize CenterCrop RandomCrop RandomResizedCrop Pad",
        "transforms.flips": "RandomHorizontalFlip RandomVerticalFlip",
        "transforms.tensor": "PILToTensor ToTensor Normalize RandomErasing",
        "transforms.affine": "RandomRotation RandomAffine",
        "transforms.color": "ColorJitter Grayscale GaussianBlur",
        "transforms.policies": "RandAugment TrivialAugmentWide RandomApply",
        "transforms.text": "Tokenize",
        "transforms.ocr.geometry": "IaaAugment EastRandomCropData ResizeShortSize",
        "transforms.ocr.maps": "MakeBorderMap MakeShrinkMap",
        "transforms.fields": "DropFields",
    },
    "batch_transform": {
        "transforms.mixing": "Mixup CutMix",
    },
    "collate_fn": {
        "transforms.collate": "DefaultCollate PadCollate ICDARCollectFN",
    },
    "worker_init_fn": {},
}

BUILTIN: dict[Kind, dict[str, str]] = {
    kind: {name: f"dataservice.{module}:{name}" for module, names in modules.items() for name in names.split()}
    for kind, modules in _MODULES.items()
}
