# Windows on pretrained GPT-2, without any training.
# Each window is tried alone, and with the first token kept in sight (an attention sink).
# This downloads GPT-2, and each variant's folder holds its own copy, of 500 MB.
title: Sliding windows on pretrained GPT-2

base:
  model: {from: "hf:openai-community/gpt2"}
  task: causal_lm
  data: {type: shakespeare, val: 0.025, length: 1024}
  train: {steps: 0, batch_size: 1}

variants:
  dense: {}
  window 512: {model.attention: {type: sliding_window, window: 512}}
  window 128: {model.attention: {type: sliding_window, window: 128}}
  window 32: {model.attention: {type: sliding_window, window: 32}}
  window 512 and sink: {model.attention: {type: longformer, window: 512, global_tokens: 1}}
  window 128 and sink: {model.attention: {type: longformer, window: 128, global_tokens: 1}}
  window 32 and sink: {model.attention: {type: longformer, window: 32, global_tokens: 1}}

prompts: ["To be, or not to be,"]
seeds: 1  # nothing is trained, so the held-out text is the only luck, and one seed gives verdicts
