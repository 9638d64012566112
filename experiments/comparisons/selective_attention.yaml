# Top-k attention when distractors multiply.
# Models learn to recall a value in rows of 32 tokens, and are judged on rows of 4,096. A softmax
# gives every distractor some weight, so thousands of them drown the right key; a query that
# keeps its eight strongest keys never hears the others. It saves no computation.
title: Top-k attention among many more distractors

base:
  model:
    type: decoder
    dim: 64
    depth: 2
    heads: 2
    attention: [{type: sliding_window, window: 2}, dense]  # the first layer binds values to keys
    position: none
    feedforward: {type: mlp, hidden: 32}
    qk_norm: true
    init: fan_in
  task: causal_lm
  data: {type: recall, length: 32, pairs: 6, symbols: 16, val: 16}
  train:
    steps: 150
    batch_size: 32
    optimizer: {type: muon, lr: 0.02, momentum: 0.9}
    schedule: {type: linear, warmup: 0, hold: 0.5}
    eval_every: 30
    eval_batch_size: 1

variants:
  dense: {}
  top 8: {model.attention.1: {type: top_k, k: 8}}

eval_lengths: [32, 512, 4096]
metric: accuracy@4096
seeds: 4
margin: 0.02
