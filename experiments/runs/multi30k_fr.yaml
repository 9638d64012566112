# English to French on Multi30k, as typed, scored by sacrebleu at its defaults.
# The model and the optimizer are those of multi30k_de.
model:
  type: seq2seq
  dim: 128
  depth: 4
  heads: 4
  feedforward: {type: mlp, hidden: 384, activation: relu}
  bias: false
  init: fan_in
  dropout: 0.2
  attention_dropout: 0

task:
  type: seq2seq
  generation: {max_new_tokens: 64, num_beams: 5}
  metrics: [bleu, chrf, loss]

data:
  type: multi30k
  source: en
  target: fr
  tokenizer: {type: bpe, vocab_size: 6144}

train:
  epochs: 16
  batch_tokens: 4096  # unlike a count of rows, this gives every step the same memory
  optimizer: {type: muon, lr: 0.015, weight_decay: 0.1, adamw: {lr: 5e-3, weight_decay: 0.1}}
  schedule: {type: linear, hold: 0.2}
