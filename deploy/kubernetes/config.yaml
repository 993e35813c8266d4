datasets:
  images: {type: ImageFolder, args: {root: /data/train}}
loaders:
  images-train:
    dataset: images
    batch_size: 64
    shuffle: true
    transforms:
      - {type: RandomResizedCrop, args: {size: 224}}
      - {type: RandomHorizontalFlip}
      - {type: ToTensor}
      - {type: Normalize, args: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}
