# English to German on Multi30k, scored as papers score it: lower-cased and tokenized.
# The model is near Transformer-Tiny (Wu et al., 2021).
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
  metrics: [{type: bleu, tokenize: none}, chrf, loss]

data:
  type: multi30k
  source: en
  target: de
  tokenized: true
  tokenizer: {type: bpe, vocab_size: 6144}

train:
  epochs: 24
  batch_tokens: 4096  # unlike a count of rows, this gives every step the same memory
  optimizer: {type: muon, lr: 0.015, weight_decay: 0.1, adamw: {lr: 5e-3, weight_decay: 0.1}}
  schedule: {type: linear, hold: 0.2}
