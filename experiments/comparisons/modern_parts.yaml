# Which of today's parts help a small Llama-style decoder?
# Each variant adds one part, trains for the baseline's FLOPs, and gets its own learning rate.
title: Modern parts in a small decoder

base:
  model:
    type: decoder
    dim: 64
    depth: 3
    heads: 2
    feedforward: gated
    norm: rms_norm
    bias: false
    init: fan_in
  task: causal_lm
  data: {type: shakespeare, val: 0.015, test: 0.03, length: 64}
  train:
    steps: 200
    batch_size: 16
    optimizer: {type: muon, momentum: 0.9, adamw: {lr: 0.01}}
    schedule: {type: linear, warmup: 0, hold: 0.3}
    eval_every: 200

variants:
  plain: {}
  canon: {model.modifiers: [canon]}
  value residual: {model.modifiers: [value_residual]}
  output gate: {model.modifiers: [output_gate]}
  sinks: {model.modifiers: [sinks]}
  sandwich: {model.block: sandwich}
  reordered: {model.block: reordered}
  parallel: {model.block: parallel}
  hyper-connections: {model.block: hyper_connections}
  latent: {model.projection: latent}
  multi-token: {task.multi_token: {tokens: 1}}

budget: flops
tune:
  train.optimizer.lr: [0.01, 0.02, 0.04]

seeds: 3
margin: 0.02
