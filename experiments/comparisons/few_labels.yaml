# Does masked-image pretraining help when only 1% of Fashion-MNIST has labels?
# Pretraining reads all training images without their labels. Every variant then learns from the
# same 588 labelled ones, at a rate that is tuned for it.
title: Masked-image pretraining with 1% of the labels

base:
  model:
    type: vit
    patch_size: 7
    dim: 64
    depth: 3
    heads: 2
    init: fan_in
    head: &classifier {type: classifier, pooling: mean}
  task: {type: classification, label_smoothing: 0.1}
  data: {type: fashion_mnist, val: 0.02, train_fraction: 0.01}
  train:
    steps: 1500  # a new model is still gaining at 600, so fewer would flatter pretraining
    batch_size: 32
    eval_every: 1500
    eval_batch_size: 256
    optimizer: {type: muon}
    schedule: {type: linear, hold: 0.3}

variants:
  from scratch: {}
  fine-tuned:
    stages:
      - &pretraining
        model.head: {type: pixels, dim: 48, depth: 1, heads: 2}
        task: {type: masked_image, normalize: false}  # many patches are plain black
        data.train_fraction: 1
        train: {steps: 2400, batch_size: 128, optimizer.lr: 0.01}
      - {model.head: *classifier, train.steps: 1000}
  linear probe:
    stages:
      - *pretraining
      - model.head: *classifier
        train: {steps: 500, freeze: [stem, cls, stack], optimizer.type: adamw}

tune: {train.optimizer.lr: [0.003, 0.01, 0.03]}
widen: 1
seeds: 3
margin: 0.005
