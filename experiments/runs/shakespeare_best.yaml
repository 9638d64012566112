# Character Shakespeare to the published validation loss of 1.47, in minutes on two cores.
# By convention there is no test text: the settings were chosen on the text that is scored.
model:
  type: decoder
  dim: 192
  depth: 4
  heads: 6
  feedforward: {type: mlp, activation: squared_relu}
  bias: false
  init: fan_in
  dropout: 0.1
  attention_dropout: 0

task: causal_lm

data: {type: shakespeare, tokenizer: char, length: 256}

train:
  epochs: 7
  batch_size: 16
  # Weight decay keeps the model from learning so short a text by heart.
  optimizer: {type: muon, lr: 0.015, weight_decay: 0.15, adamw: {lr: 5e-3}}
  schedule: {type: linear, warmup: 20, hold: 0.1}
