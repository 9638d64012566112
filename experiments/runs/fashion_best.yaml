# A Vision Transformer with a convolutional stem, to the published 92.3% on Fashion-MNIST.
model:
  type: vit
  stem: {type: conv, width: 32, depth: 2}
  patch_size: 4
  dim: 96
  depth: 2
  heads: 3
  feedforward: {type: mlp, hidden: 192}
  init: fan_in
  head: {type: classifier, pooling: mean}

task: {type: classification, label_smoothing: 0.1}

data:
  type: fashion_mnist
  val: 0.05
  augment: {shift: 0.04, erase: 0.25}

train:
  epochs: 22
  batch_size: 128
  optimizer: {type: muon, lr: 0.01, weight_decay: 0.05, adamw: {lr: 3e-3, weight_decay: 0.05}}
  schedule: {type: linear, hold: 0.2}
