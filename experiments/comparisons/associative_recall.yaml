# Attention patterns on recall of a value seen earlier.
# Eight key-value pairs open each row of 128 tokens, and each key returns at a random place.
# The first layer always sees two tokens, which binds each value to its key; variants differ in
# the second, which has to look the value up.
title: Attention patterns on associative recall

base:
  model:
    type: decoder
    dim: 64
    depth: 2
    heads: 2
    attention: [{type: sliding_window, window: 2}, dense]
    position: none
    feedforward: {type: mlp, hidden: 32}
    qk_norm: true
    init: fan_in
  task: causal_lm
  data: {type: recall, length: 128, pairs: 8, symbols: 16, val: 128}
  train:
    steps: 200
    batch_size: 32
    optimizer: {type: muon, lr: 0.02, momentum: 0.9}
    schedule: {type: linear, warmup: 0, hold: 0.5}
    eval_every: 20

variants:
  dense: {}
  window: {model.attention.1: {type: sliding_window, window: 32}}
  # Its global tokens are the 16 that hold the pairs.
  longformer: {model.attention.1: {type: longformer, window: 16, global_tokens: 16}}
  lsh: {model.attention.1: {type: lsh, buckets: 4, window: 16, hashes: 2}}
  linear: {model.attention.1: linear}

seeds: {max: 6}  # LSH and linear attention vary much; the others stop at three seeds
metric: accuracy
margin: 0.05
