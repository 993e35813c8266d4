datasets:
  waves: {type: waves.Waves, args: {length: 1000}}  # waves.py lies beside this file
loaders:
  train: {dataset: waves, batch_size: 50, shuffle: true}
