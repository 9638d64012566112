# Recall against the size of the state that decoding keeps.
# Each row of 64 tokens repeats twelve key-value pairs in random order. Attention keeps every
# token; a recurrent layer must press the pairs into a state, here of 64 x 4, 8 or 32 numbers.
# `tzoo describe` gives a model's `state_bytes`.
title: Recall against state size

base:
  model:
    type: decoder
    dim: 64
    depth: 2
    heads: 2
    position: none
    feedforward: none
    norm: rms_norm
    init: fan_in
  task: causal_lm
  data: {type: multi_query_recall, length: 64, pairs: 12, symbols: 16, val: 128}
  train:
    steps: 320
    batch_size: 16
    optimizer: {type: muon, lr: 0.02, momentum: 0.9, adamw: {lr: 0.02}}
    schedule: {type: linear, warmup: 0, hold: 0.5}
    eval_every: 80

variants:
  # A first layer that sees two tokens binds each value to its key, as the short convolution does.
  attention:
    model.attention: [{type: sliding_window, window: 2}, dense]
    model.qk_norm: true
  window 16:
    model.attention: [{type: sliding_window, window: 2}, {type: sliding_window, window: 16}]
    model.qk_norm: true
  hybrid:
    model.attention: [{type: gated_delta, head_dim: 4, value_dim: 32}, dense]
    model.qk_norm: true
  gated_delta 4: {model.attention: {type: gated_delta, head_dim: 4, value_dim: 32}}
  gated_delta 8: {model.attention: {type: gated_delta, head_dim: 8, value_dim: 32}}
  gated_delta 32: {model.attention: {type: gated_delta, head_dim: 32, value_dim: 32}}
  mamba2 4: {model.attention: {type: mamba2, state: 4, expand: 1, head_dim: 16}}
  mamba2 8: {model.attention: {type: mamba2, state: 8, expand: 1, head_dim: 16}}
  mamba2 32: {model.attention: {type: mamba2, state: 32, expand: 1, head_dim: 16}}

seeds: 3
metric: accuracy
margin: 0.05
