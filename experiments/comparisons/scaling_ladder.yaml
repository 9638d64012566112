# Does the lead of rotary positions over learned ones last as the model grows?
# Four sizes, each on 20 tokens a parameter. Under muP the rate is tuned at the smallest only.
# For GPUs, change the sizes under `scales`.
title: Learned or rotary positions, at four sizes

base:
  model:
    type: decoder
    depth: 2
    max_length: 64
    bias: false
    init: fan_in
    parametrization: {type: mup, base_dim: 32, base_head_dim: 16, base_depth: 2}
  task: causal_lm
  data: {type: python_source, tokenizer: byte, val: 0.005, test: 0.01, length: 64}
  train:
    batch_size: 32
    optimizer: {type: muon, adamw: {lr: 0.01}}
    schedule: linear

variants:
  learned: {model.position: learned}
  rotary: {model.position: rotary}

scales:
  tiny: {model.dim: 32, model.heads: 2}
  small: {model.dim: 48, model.heads: 3}
  medium: {model.dim: 64, model.heads: 4}
  large: {model.dim: 80, model.heads: 5}

budget: {tokens_per_parameter: 20}
tune:
  train.optimizer.lr: [0.01, 0.02, 0.04]

seeds: 3
margin: 0.01
