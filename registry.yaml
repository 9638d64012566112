# Every name that a config can use. An entry has a `target` class, or is a preset made of `options`.

model:
  encoder:
    target: tzoo.models.encoder:Encoder
    summary: Reads a text in both directions (BERT-style).
    paper: Devlin et al. (2019), arXiv:1810.04805
  decoder:
    target: tzoo.models.decoder:Decoder
    summary: Predicts each token from those before it (GPT-style).
    paper: Radford et al. (2019), Language Models are Unsupervised Multitask Learners
  seq2seq:
    target: tzoo.models.seq2seq:Seq2Seq
    summary: Writes one sequence while reading another (T5-style).
    paper: Vaswani et al. (2017), arXiv:1706.03762
  vit:
    target: tzoo.models.vit:Vit
    summary: Reads an image as a sequence of patches.
    paper: Dosovitskiy et al. (2021), arXiv:2010.11929
  dual_encoder:
    target: tzoo.models.dual_encoder:DualEncoder
    summary: Embeds images and texts in one space (CLIP-style).
    paper: Radford et al. (2021), arXiv:2103.00020

  # Published architectures, untrained. `hf:NAME` loads trained weights.
  transformer_base:
    summary: The original encoder-decoder; set target_vocab_size for separate vocabularies.
    paper: Vaswani et al. (2017), arXiv:1706.03762
    options:
      type: seq2seq
      dim: 512
      depth: 6
      heads: 8
      position: sinusoidal
      feedforward: {type: mlp, hidden: 2048, activation: relu}
      norm_position: post
      dropout: 0.1
      init: xavier
  gpt2:
    summary: The smallest GPT-2.
    paper: Radford et al. (2019), Language Models are Unsupervised Multitask Learners
    options:
      type: decoder
      vocab_size: 50257
      max_length: 1024
      dim: 768
      depth: 12
      heads: 12
      position: learned
      feedforward: {type: mlp, activation: gelu_tanh}
      dropout: 0.1
  bert_base:
    summary: BERT-base, without a head.
    paper: Devlin et al. (2019), arXiv:1810.04805
    options:
      type: encoder
      vocab_size: 30522
      max_length: 512
      token_types: 2
      dim: 768
      depth: 12
      heads: 12
      position: learned
      norm: {type: layer_norm, eps: 1e-12}
      norm_position: post
      embedding_norm: true
      dropout: 0.1
      init: {type: normal, scale_by_depth: false}
  distilbert:
    summary: BERT-base at half the depth, without token types.
    paper: Sanh et al. (2019), arXiv:1910.01108
    options: {type: bert_base, depth: 6, token_types: 0}
  albert_base:
    summary: BERT-base with one shared layer and a factorized embedding.
    paper: Lan et al. (2020), arXiv:1909.11942
    options:
      type: bert_base
      vocab_size: 30000
      embedding_dim: 128
      layer_groups: 1
      feedforward: {type: mlp, activation: gelu_tanh}
      dropout: 0.0
  tinybert:
    summary: The four-layer student of BERT-base.
    paper: Jiao et al. (2020), arXiv:1909.10351
    options: {type: bert_base, dim: 312, depth: 4, feedforward: {type: mlp, hidden: 1200}}
  t5_small:
    summary: The smallest T5.
    paper: Raffel et al. (2020), arXiv:1910.10683
    options:
      type: seq2seq
      vocab_size: 32128
      dim: 512
      depth: 6
      heads: 8
      position: relative
      attention_scale: 1.0
      feedforward: {type: mlp, activation: relu, dropout: 0.1}
      norm: rms_norm
      bias: false
      dropout: 0.1
      head: {type: lm, scale: 0.04419417382415922} # 1 / sqrt(512)
  vit_base:
    summary: ViT-B/16 at 224 pixels, without a head.
    paper: Dosovitskiy et al. (2021), arXiv:2010.11929
    options:
      type: vit
      image_size: 224
      patch_size: 16
      dim: 768
      depth: 12
      heads: 12
      norm: {type: layer_norm, eps: 1e-12}
      init: {type: normal, scale_by_depth: false}
  longformer_base:
    summary: RoBERTa-base with windows of 512 and global tokens, for 4,096 tokens.
    paper: Beltagy et al. (2020), arXiv:2004.05150
    options:
      type: bert_base
      vocab_size: 50265
      max_length: 4096
      token_types: 1
      attention: {type: longformer, window: 512, global_projections: true}
      norm: {type: layer_norm, eps: 1e-5}
  bigbird_base:
    summary: RoBERTa-base with window, global and random blocks, for 4,096 tokens.
    paper: Zaheer et al. (2020), arXiv:2007.14062
    options:
      type: bert_base
      vocab_size: 50358
      max_length: 4096
      attention: bigbird
      feedforward: {type: mlp, activation: gelu_tanh}
  reformer:
    summary: A decoder with Reformer's hashed attention and sizes; its layers are not reversible.
    paper: Kitaev et al. (2020), arXiv:2001.04451
    options:
      type: decoder
      dim: 1024
      depth: 12
      heads: 8
      attention: {type: lsh, buckets: 64, hashes: 4}
      position: sinusoidal
      feedforward: {type: mlp, activation: relu}
  transformer_xh:
    summary: BERT-base with extra-hop attention between passages in its last three layers.
    paper: "Zhao et al. (2020), Transformer-XH: Multi-Evidence Reasoning with eXtra Hop Attention"
    options: {type: bert_base, hops: 3}
  llama_style:
    summary: Llama's blocks with grouped-query heads, at 135M parameters.
    paper: Touvron et al. (2023), arXiv:2307.09288
    options:
      type: decoder
      vocab_size: 49152
      dim: 576
      depth: 30
      heads: 9
      kv_heads: 3
      feedforward: gated
      norm: {type: rms_norm, eps: 1e-5}
      bias: false

  # Sizes that train on a laptop. The data sets their vocabulary or image size.
  gpt_tiny:
    summary: A decoder of 0.8M parameters plus embeddings.
    options: {type: decoder, dim: 128, depth: 4, heads: 4}
  llama_tiny:
    summary: Llama's blocks, at 0.7M parameters plus embeddings.
    options: {type: llama_style, vocab_size: null, dim: 128, depth: 4, heads: 4, kv_heads: 2}
  bert_tiny:
    summary: An encoder of 0.4M parameters plus embeddings.
    options: {type: encoder, dim: 128, depth: 2, heads: 2, dropout: 0.1}
  transformer_tiny:
    summary: An encoder-decoder of 1.4M parameters plus embeddings.
    options: {type: seq2seq, dim: 128, depth: 3, heads: 4, dropout: 0.1}
  vit_tiny:
    summary: A ViT of 0.5M parameters.
    options: {type: vit, dim: 96, depth: 4, heads: 3}
  qwen3_tiny:
    summary: Qwen3's blocks, with normalized queries and keys, at 0.7M parameters plus embeddings.
    paper: Qwen Team (2025), arXiv:2505.09388
    options: {type: llama_tiny, qk_norm: true, norm: {type: rms_norm, eps: 1e-6}}
  qwen3_next_tiny:
    summary: Qwen3-Next's recurrent layers, gated attention and experts, at 1.2M parameters plus embeddings.
    paper: "Qwen Team (2025), Qwen3-Next: Towards Ultimate Training & Inference Efficiency"
    options:
      type: qwen3_tiny
      attention: [gated_delta, gated_delta, gated_delta, dense]
      modifiers: [output_gate]
      position: {type: rotary, fraction: 0.25}
      feedforward:
        type: moe
        expert: {type: gated, hidden: 64}
        shared: {type: gated, hidden: 64}
        shared_gate: true
  gemma3_tiny:
    summary: Gemma 3's sandwich norms and five windows to one dense layer, at 1.1M parameters plus embeddings.
    paper: Gemma Team (2025), arXiv:2503.19786
    options:
      type: qwen3_tiny
      depth: 6
      block: sandwich
      attention: [&near {type: sliding_window, window: 64}, *near, *near, *near, *near, dense]
      position: [rotary, rotary, rotary, rotary, rotary, {type: rotary, base: 1000000}]
      feedforward: {type: gated, activation: gelu_tanh}
      embedding_scale: true
  olmo2_tiny:
    summary: OLMo 2's norms on each branch's output, at 0.8M parameters plus embeddings.
    paper: Team OLMo (2025), arXiv:2501.00656
    options: {type: qwen3_tiny, kv_heads: null, block: reordered, qk_norm: full}
  deepseek_v3_tiny:
    summary: DeepSeek-V3's latent attention and bias-balanced experts, at 1.0M parameters plus embeddings.
    paper: DeepSeek-AI (2024), arXiv:2412.19437
    options:
      type: llama_tiny
      kv_heads: null
      head_dim: 48
      projection: {type: latent, rank: 32, rotary_dim: 16, value_dim: 32}
      feedforward:
        - gated
        - &routed
          type: moe
          expert: {type: gated, hidden: 64}
          shared: {type: gated, hidden: 64}
          score: sigmoid
          balance: 0
          bias_rate: 0.001
        - *routed
        - *routed
  gpt_oss_tiny:
    summary: gpt-oss's sinks, alternating windows and experts, at 1.0M parameters plus embeddings.
    paper: OpenAI (2025), arXiv:2508.10925
    options:
      type: llama_tiny
      bias: true
      attention: [{type: sliding_window, window: 64}, dense]
      modifiers: [sinks]
      feedforward: {type: moe, router_bias: true, expert: {type: clamped_gated, hidden: 64}}
  mamba2_tiny:
    summary: Mamba-2, without attention or feed-forwards, at 0.7M parameters plus embeddings.
    paper: Dao and Gu (2024), arXiv:2405.21060
    options:
      type: llama_tiny
      depth: 6
      kv_heads: null
      attention: {type: mamba2, state: 64}
      position: none
      feedforward: none
  modernbert_tiny:
    summary: ModernBERT's two windows to one dense layer, at 0.6M parameters plus embeddings.
    paper: Warner et al. (2024), arXiv:2412.13663
    options:
      type: encoder
      dim: 128
      depth: 3
      heads: 2
      block: {type: standard, first_norm: false}
      attention: [dense, {type: sliding_window, window: 64}, {type: sliding_window, window: 64}]
      position: [{type: rotary, base: 160000}, rotary, rotary]
      feedforward: {type: gated, activation: gelu}
      embedding_norm: true
      bias: false
  dinov2_tiny:
    summary: DINOv2's scaled branches and positions for any image size, at 0.5M parameters.
    paper: Oquab et al. (2023), arXiv:2304.07193
    options: {type: vit_tiny, modifiers: [layer_scale], position: {type: interpolated, grid: 8}}

attention:
  dense:
    target: tzoo.blocks.patterns.dense:Dense
    summary: Every token sees every other.
    paper: Vaswani et al. (2017), arXiv:1706.03762
  sliding_window:
    target: tzoo.blocks.patterns.sliding_window:SlidingWindow
    summary: Each token sees its nearest neighbours.
    paper: Beltagy et al. (2020), arXiv:2004.05150
  longformer:
    target: tzoo.blocks.patterns.longformer:Longformer
    summary: A dilated window, and global tokens that see and are seen by all.
    paper: Beltagy et al. (2020), arXiv:2004.05150
  bigbird:
    target: tzoo.blocks.patterns.bigbird:BigBird
    summary: Blocks of tokens see neighbouring, global and random blocks.
    paper: Zaheer et al. (2020), arXiv:2007.14062
  lsh:
    target: tzoo.blocks.patterns.lsh:Lsh
    summary: Each token sees nearby tokens that hash to its bucket (Reformer).
    paper: Kitaev et al. (2020), arXiv:2001.04451
  neighbourhood:
    target: tzoo.blocks.patterns.neighbourhood:Neighbourhood
    summary: Each patch sees the nearest square of patches.
    paper: Hassani et al. (2023), arXiv:2204.07143
  shifted_window:
    target: tzoo.blocks.patterns.shifted_window:ShiftedWindow
    summary: Patches attend within square windows, which move from layer to layer (Swin).
    paper: Liu et al. (2021), arXiv:2103.14030
  prefix:
    target: tzoo.blocks.patterns.prefix:Prefix
    summary: Bidirectional over a prompt, then causal.
    paper: Raffel et al. (2020), arXiv:1910.10683
  top_k:
    target: tzoo.blocks.patterns.top_k:TopK
    summary: Each query keeps only its strongest keys; this saves no computation.
    paper: Zhao et al. (2019), arXiv:1912.11637
  segment_memory:
    target: tzoo.blocks.patterns.segment_memory:SegmentMemory
    summary: Each segment sees itself and a memory of earlier states (Transformer-XL).
    paper: Dai et al. (2019), arXiv:1901.02860
  linear:
    target: tzoo.blocks.mixer.linear_attention:LinearAttention
    summary: Kernelized attention, with a fixed-size state in decoding.
    paper: Katharopoulos et al. (2020), arXiv:2006.16236
  gated_delta:
    target: tzoo.blocks.mixer.gated_delta:GatedDelta
    summary: A recurrent memory that decays and overwrites by key (Gated DeltaNet, Qwen3-Next).
    paper: Yang et al. (2024), arXiv:2412.06464
  mamba2:
    target: tzoo.blocks.mixer.mamba2:Mamba2
    summary: A selective state space (Mamba-2).
    paper: Dao and Gu (2024), arXiv:2405.21060

projection:
  standard:
    target: tzoo.blocks.projections.standard:StandardProjection
    summary: Queries, keys and values are linear maps of the input.
    paper: Vaswani et al. (2017), arXiv:1706.03762
  latent:
    target: tzoo.blocks.projections.latent:Latent
    summary: Keys and values come from one narrow vector, which is cached (DeepSeek's MLA).
    paper: DeepSeek-AI (2024), arXiv:2405.04434

modifier:
  output_gate:
    target: tzoo.blocks.modifiers.output_gate:OutputGate
    summary: A sigmoid of the input scales each head's output.
    paper: Qiu et al. (2025), arXiv:2505.06708
  sinks:
    target: tzoo.blocks.modifiers.sinks:Sinks
    summary: A trained score without a value joins each head's softmax (gpt-oss).
    paper: OpenAI (2025), arXiv:2508.10925
  softcap:
    target: tzoo.blocks.modifiers.softcap:Softcap
    summary: Bounds the attention scores with a tanh.
    paper: Gemma Team (2024), arXiv:2408.00118
  value_residual:
    target: tzoo.blocks.modifiers.value_residual:ValueResidual
    summary: Each layer mixes its values with those of the first.
    paper: Zhou et al. (2024), arXiv:2410.17897
  canon:
    target: tzoo.blocks.modifiers.canon:Canon
    summary: Adds a short causal convolution to each branch's input.
    paper: "Allen-Zhu (2025), Physics of Language Models: Part 4.1, Architecture Design and the Magic of Canon Layers"
  layer_scale:
    target: tzoo.blocks.modifiers.layer_scale:LayerScale
    summary: A trained factor for each channel of what a branch adds.
    paper: Touvron et al. (2021), arXiv:2103.17239

block:
  standard:
    target: tzoo.blocks.layers.standard:StandardBlock
    summary: Attention, then a feed-forward, each added to the residual stream.
    paper: Vaswani et al. (2017), arXiv:1706.03762
  sandwich:
    target: tzoo.blocks.layers.sandwich:Sandwich
    summary: A norm before each branch and another after it (Gemma).
    paper: Ding et al. (2021), arXiv:2105.13290
  reordered:
    target: tzoo.blocks.layers.reordered:Reordered
    summary: A norm on each branch's output, and none on its input (OLMo 2).
    paper: Team OLMo (2025), arXiv:2501.00656
  parallel:
    target: tzoo.blocks.layers.parallel:Parallel
    summary: Attention and the feed-forward read the same input (GPT-J, GPT-NeoX).
    paper: Wang and Komatsuzaki (2021), GPT-J-6B
  hyper_connections:
    target: tzoo.blocks.layers.hyper_connections:HyperConnections
    summary: Several residual streams, which each branch reads, mixes and writes.
    paper: Zhu et al. (2025), arXiv:2409.19606

position:
  none:
    target: tzoo.blocks.positions.base:Position
    summary: No position signal; a causal stack can still infer order.
    paper: Haviv et al. (2022), arXiv:2203.16634
  learned:
    target: tzoo.blocks.positions.learned:Learned
    summary: A trained vector for each position, up to max_length.
    paper: Gehring et al. (2017), arXiv:1705.03122
  sinusoidal:
    target: tzoo.blocks.positions.sinusoidal:Sinusoidal
    summary: Fixed sines and cosines added to the embeddings, at any length.
    paper: Vaswani et al. (2017), arXiv:1706.03762
  sinusoidal_2d:
    target: tzoo.blocks.positions.sinusoidal:Sinusoidal2d
    summary: Sinusoids of a patch's row and column.
    paper: Beyer et al. (2022), arXiv:2205.01580
  interpolated:
    target: tzoo.blocks.positions.interpolated:Interpolated
    summary: A trained grid of vectors, stretched over an image of any size (DINOv2).
    paper: Oquab et al. (2023), arXiv:2304.07193
  rotary:
    target: tzoo.blocks.positions.rotary:Rotary
    summary: Rotates queries and keys, so that scores depend on distance.
    paper: Su et al. (2021), arXiv:2104.09864
  rotary_linear:
    target: tzoo.blocks.positions.scaled_rotary:LinearRotary
    summary: Rotary positions for longer texts, with all frequencies slowed alike.
    paper: Chen et al. (2023), arXiv:2306.15595
  rotary_llama3:
    target: tzoo.blocks.positions.scaled_rotary:Llama3Rotary
    summary: Rotary positions for longer texts, with only the low frequencies slowed.
    paper: Grattafiori et al. (2024), arXiv:2407.21783
  rotary_yarn:
    target: tzoo.blocks.positions.scaled_rotary:YarnRotary
    summary: Rotary positions for longer texts, with slowed low frequencies and sharper attention.
    paper: Peng et al. (2024), arXiv:2309.00071
  rotary_2d:
    target: tzoo.blocks.positions.rotary:Rotary2d
    summary: Rotates half of each head by a patch's row and half by its column.
    paper: Heo et al. (2024), arXiv:2403.13298
  alibi:
    target: tzoo.blocks.positions.alibi:Alibi
    summary: Lowers scores in proportion to distance, at a fixed slope per head.
    paper: Press et al. (2022), arXiv:2108.12409
  relative:
    target: tzoo.blocks.positions.relative:Relative
    summary: A trained bias for each head and bucket of distance (T5).
    paper: Raffel et al. (2020), arXiv:1910.10683

feedforward:
  mlp:
    target: tzoo.blocks.feedforward.mlp:Mlp
    summary: Two linear maps around an activation.
    paper: Vaswani et al. (2017), arXiv:1706.03762
  gated:
    target: tzoo.blocks.feedforward.mlp:Gated
    summary: One projection gates another (SwiGLU, GEGLU).
    paper: Shazeer (2020), arXiv:2002.05202
  clamped_gated:
    target: tzoo.blocks.feedforward.mlp:ClampedGated
    summary: SwiGLU with clamped projections (gpt-oss).
    paper: OpenAI (2025), arXiv:2508.10925
  none:
    target: tzoo.blocks.feedforward.none:NoFeedForward
    summary: No feed-forward; the layer is its mixer alone.
    paper: Gu and Dao (2023), arXiv:2312.00752
  moe:
    target: tzoo.blocks.feedforward.experts:MixtureOfExperts
    summary: Routes each token to its top experts, dropping none.
    paper: Fedus et al. (2022), arXiv:2101.03961

norm:
  layer_norm:
    target: tzoo.blocks.norms.layer_norm:LayerNorm
    summary: Centres and scales each token.
    paper: Ba et al. (2016), arXiv:1607.06450
  rms_norm:
    target: tzoo.blocks.norms.rms_norm:RmsNorm
    summary: Scales each token by its root mean square.
    paper: Zhang and Sennrich (2019), arXiv:1910.07467

stem:
  patch:
    target: tzoo.blocks.stems.patch:Patch
    summary: A linear map of each patch.
    paper: Dosovitskiy et al. (2021), arXiv:2010.11929
  conv:
    target: tzoo.blocks.stems.conv:Conv
    summary: Strided 3 x 3 convolutions with GroupNorm.
    paper: Xiao et al. (2021), arXiv:2106.14881
  backbone:
    target: tzoo.blocks.stems.backbone:Backbone
    summary: The early stages of a torchvision ResNet (the hybrid ViT).
    paper: Dosovitskiy et al. (2021), arXiv:2010.11929

head:
  none:
    target: tzoo.blocks.heads.base:NoHead
    summary: Returns the hidden states.
  lm:
    target: tzoo.blocks.heads.language_model:LanguageModel
    summary: Logits over the vocabulary at each token.
  classifier:
    target: tzoo.blocks.heads.classifier:Classifier
    summary: Logits for the whole input, from its first token, last token or mean.
  token_classifier:
    target: tzoo.blocks.heads.classifier:TokenClassifier
    summary: Logits over the classes at each token.
  pixels:
    target: tzoo.blocks.heads.pixels:Pixels
    summary: A small Transformer that draws every patch from the visible ones (MAE's decoder).
    paper: He et al. (2022), arXiv:2111.06377
  span:
    target: tzoo.blocks.heads.span:Span
    summary: Logits for an answer's start and end at each token.

init:
  normal:
    target: tzoo.blocks.initialization.normal:Normal
    summary: Normal weights of one deviation, as in BERT and GPT-2.
    paper: Radford et al. (2019), Language Models are Unsupervised Multitask Learners
  xavier:
    target: tzoo.blocks.initialization.xavier:Xavier
    summary: Uniform weights scaled by fan-in and fan-out.
    paper: Glorot and Bengio (2010), Understanding the difficulty of training deep feedforward neural networks
  fan_in:
    target: tzoo.blocks.initialization.fan_in:FanIn
    summary: Weights scaled by fan-in, with each residual branch starting at zero.
    paper: Zhang et al. (2019), arXiv:1901.09321

parametrization:
  standard:
    target: tzoo.blocks.parametrization.base:Parametrization
    summary: One learning rate for all weights; the best one falls as the model grows.
  mup:
    target: tzoo.blocks.parametrization.mup:MuP
    summary: Scales weights, rates and branches, so that the best rate holds at any width and depth.
    paper: Yang et al. (2022), arXiv:2203.03466

task:
  causal_lm:
    target: tzoo.tasks.causal_lm:CausalLm
    summary: Predict each next token.
  masked_lm:
    target: tzoo.tasks.masked_lm:MaskedLm
    summary: Restore masked tokens.
    paper: Devlin et al. (2019), arXiv:1810.04805
  masked_image:
    target: tzoo.tasks.masked_image:MaskedImage
    summary: Draw the hidden patches of an image from the visible ones (MAE).
    paper: He et al. (2022), arXiv:2111.06377
  span_corruption:
    target: tzoo.tasks.span_corruption:SpanCorruption
    summary: Write out the spans that sentinels replaced.
    paper: Raffel et al. (2020), arXiv:1910.10683
  seq2seq:
    target: tzoo.tasks.seq2seq:Seq2SeqTask
    summary: Write a target text for a source text.
  summarization:
    target: tzoo.tasks.summarization:Summarization
    summary: Write a short text for a long one, scored by ROUGE.
  question_answering:
    target: tzoo.tasks.question_answering:QuestionAnswering
    summary: Mark the answer to a question in a passage of any length.
    paper: Devlin et al. (2019), arXiv:1810.04805
  classification:
    target: tzoo.tasks.classification:Classification
    summary: Give a text or an image one label.
  token_classification:
    target: tzoo.tasks.token_classification:TokenClassification
    summary: Give each word a label.
  multi_label:
    target: tzoo.tasks.multi_label:MultiLabel
    summary: Give a text or an image any number of labels.
  regression:
    target: tzoo.tasks.regression:Regression
    summary: Give a text or an image a number.
  contrastive:
    target: tzoo.tasks.contrastive:Contrastive
    summary: Match each image with its caption, among those of the whole batch.
    paper: Radford et al. (2021), arXiv:2103.00020
  distillation:
    target: tzoo.tasks.distillation.task:Distillation
    summary: Learn any other task from a trained teacher.

recipe:
  soft_targets:
    target: tzoo.tasks.distillation.recipes:Recipe
    summary: The student matches the teacher's softened outputs.
    paper: Hinton et al. (2015), arXiv:1503.02531
  distilbert:
    target: tzoo.tasks.distillation.recipes:DistilBert
    summary: Soft targets, the task loss and a cosine loss, from alternate teacher layers.
    paper: Sanh et al. (2019), arXiv:1910.01108
  tinybert:
    target: tzoo.tasks.distillation.recipes:TinyBert
    summary: Embeddings, hidden states and attention scores, then soft labels.
    paper: Jiao et al. (2020), arXiv:1909.10351
  alone:
    summary: The task's own loss with the teacher's tokenizer, as the control of a comparison.
    options: {type: soft_targets, soft: 0, hard: 1}

metric:
  loss:
    target: tzoo.tasks.metrics:Loss
    summary: The mean loss, without label smoothing.
  perplexity:
    target: tzoo.tasks.metrics:Perplexity
    summary: The exponential of the loss per token.
  bits_per_byte:
    target: tzoo.tasks.metrics:BitsPerByte
    summary: The loss per byte of UTF-8, comparable across tokenizers.
  accuracy:
    target: tzoo.tasks.metrics:Accuracy
    summary: The share of labels or tokens predicted exactly.
  top5_accuracy:
    target: tzoo.tasks.label_metrics:Top5Accuracy
    summary: The share of labels that are among the five likeliest classes.
  micro_f1:
    target: tzoo.tasks.label_metrics:MicroF1
    summary: F1 over all labels of all examples together, for multi_label.
  mean_average_precision:
    target: tzoo.tasks.label_metrics:MeanAveragePrecision
    summary: The area under each label's precision-recall curve, averaged, for multi_label.
  hamming_loss:
    target: tzoo.tasks.label_metrics:HammingLoss
    summary: The share of wrong decisions, for multi_label.
  macro_f1:
    target: tzoo.tasks.metrics:MacroF1
    summary: F1 averaged over the classes.
  entity_f1:
    target: tzoo.tasks.metrics:EntityF1
    summary: F1 of whole entities in BIO tags, as CoNLL scores them.
  bleu:
    target: tzoo.tasks.metrics:Bleu
    summary: Corpus BLEU, by sacrebleu.
    paper: Post (2018), arXiv:1804.08771
  chrf:
    target: tzoo.tasks.metrics:Chrf
    summary: Character n-gram F-score, by sacrebleu.
    paper: "Popović (2015), chrF: character n-gram F-score for automatic MT evaluation"
  exact_match:
    target: tzoo.tasks.metrics:ExactMatch
    summary: The share of generated texts that equal their reference.
  rouge_1:
    target: tzoo.tasks.rouge:Rouge1
    summary: F1 of the words shared with the reference.
    paper: "Lin (2004), ROUGE: A Package for Automatic Evaluation of Summaries"
  rouge_2:
    target: tzoo.tasks.rouge:Rouge2
    summary: F1 of the pairs of words shared with the reference.
  rouge_l:
    target: tzoo.tasks.rouge:RougeL
    summary: F1 of the longest common subsequence of words.
  rouge_lsum:
    target: tzoo.tasks.rouge:RougeLsum
    summary: F1 of the longest common subsequences between sentences.
  squad_f1:
    target: tzoo.tasks.squad_metrics:SquadF1
    summary: F1 of an answer's words, as SQuAD scores it.
    paper: Rajpurkar et al. (2016), arXiv:1606.05250
  squad_exact_match:
    target: tzoo.tasks.squad_metrics:SquadExactMatch
    summary: The share of answers that equal a gold one, as SQuAD scores them.
  rmse:
    target: tzoo.tasks.metrics:Rmse
    summary: The root of the mean squared error.
  pearson:
    target: tzoo.tasks.metrics:Pearson
    summary: The correlation of predictions with their targets.
  caption_recall:
    target: tzoo.tasks.retrieval:CaptionRecall
    summary: The share of images that rank a right caption first.
  caption_recall_5:
    target: tzoo.tasks.retrieval:CaptionRecall5
    summary: The share of images that rank a right caption among the first five.
  image_recall:
    target: tzoo.tasks.retrieval:ImageRecall
    summary: The share of captions that rank a right image first.
  image_recall_5:
    target: tzoo.tasks.retrieval:ImageRecall5
    summary: The share of captions that rank a right image among the first five.

data:
  text:
    target: tzoo.data.text:TextFiles
    summary: Running text or documents, from files, folders or globs.
  table:
    target: tzoo.data.table:Table
    summary: Rows of a CSV, TSV, JSON or Parquet file.
  chat:
    target: tzoo.data.chat:Chat
    summary: Conversations, or prompts with their answers, in the model's chat template.
  conll:
    target: tzoo.data.conll:Conll
    summary: A word and its tag on each line, with a blank line between sentences.
  parallel:
    target: tzoo.data.parallel:Parallel
    summary: Source and target files with one sentence a line.
  images:
    target: tzoo.data.images:ImageFolder
    summary: A folder of images for each class.
  captions:
    target: tzoo.data.captions:CaptionTable
    summary: A table of images and their captions.
  class_captions:
    target: tzoo.data.captions:ClassCaptions
    summary: Labelled images, captioned with their class names.
  graphs:
    target: tzoo.data.graphs:GraphTable
    summary: A table of linked passages, for extra-hop attention.
  mix:
    target: tzoo.data.mix:Mix
    summary: Several data sets as text to text, each with its prefix.
    paper: Raffel et al. (2020), arXiv:1910.10683
  python_docs:
    target: tzoo.data.named:PythonDocs
    summary: The English of Python's own manual; needs no download.
  python_source:
    target: tzoo.data.python_source:PythonSource
    summary: The code of Python's standard library; needs no download.
  shakespeare:
    target: tzoo.data.named:Shakespeare
    summary: 1.1 MB of plays.
    paper: Karpathy (2015), github.com/karpathy/char-rnn
  multi30k:
    target: tzoo.data.named:Multi30k
    summary: 29,000 captions in English, German and French.
    paper: Elliott et al. (2016), arXiv:1605.00459
  sst2:
    target: tzoo.data.named:Sst2
    summary: 7,792 sentences from film reviews, positive or negative.
    paper: Socher et al. (2013), Recursive Deep Models for Semantic Compositionality Over a Sentiment Treebank
  mnist:
    target: tzoo.data.vision_sets:Mnist
    summary: 70,000 handwritten digits.
    paper: LeCun et al. (1998), Gradient-based learning applied to document recognition
  fashion_mnist:
    target: tzoo.data.vision_sets:FashionMnist
    summary: 70,000 pictures of clothes.
    paper: Xiao et al. (2017), arXiv:1708.07747
  cifar10:
    target: tzoo.data.vision_sets:Cifar10
    summary: 60,000 small photographs in 10 classes.
    paper: Krizhevsky (2009), Learning multiple layers of features from tiny images
  cifar100:
    target: tzoo.data.vision_sets:Cifar100
    summary: 60,000 small photographs in 100 classes.
    paper: Krizhevsky (2009), Learning multiple layers of features from tiny images
  recall:
    target: tzoo.data.probes:Recall
    summary: "Generated: give the value that followed a key earlier."
    paper: Arora et al. (2023), arXiv:2312.04927
  multi_query_recall:
    target: tzoo.data.probes:MultiQueryRecall
    summary: "Generated: give the value of every key that returns, in a row full of pairs."
    paper: Poli et al. (2024), arXiv:2403.17844
  noisy_recall:
    target: tzoo.data.probes:NoisyRecall
    summary: "Generated: the same, with noise between the pairs."
    paper: Poli et al. (2024), arXiv:2403.17844
  selective_copy:
    target: tzoo.data.probes:SelectiveCopy
    summary: "Generated: repeat the symbols that lie among blanks."
    paper: Gu and Dao (2023), arXiv:2312.00752
  state_tracking:
    target: tzoo.data.probes:StateTracking
    summary: "Generated: follow a sequence of permutations, or parity."
    paper: Merrill et al. (2024), arXiv:2404.08819
  copy:
    target: tzoo.data.probes:Copy
    summary: "Generated: repeat a random sequence."
    paper: Kitaev et al. (2020), arXiv:2001.04451
  two_hop:
    target: tzoo.data.two_hop:TwoHop
    summary: "Generated: answer from a passage two links away."
  nested:
    target: tzoo.data.probes:Nested
    summary: "Generated: evaluate a nested expression (ListOps)."
    paper: Nangia and Bowman (2018), arXiv:1804.06028

transform:
  random_resized_crop:
    target: tzoo.data.transforms:RandomResizedCrop
    summary: A random box of a training picture, resized to the model's size.
    paper: Szegedy et al. (2015), arXiv:1409.4842
  rand_augment:
    target: tzoo.data.transforms:RandAugment
    summary: A few random changes of geometry and colour, all of one strength.
    paper: Cubuk et al. (2020), arXiv:1909.13719

tokenizer:
  char:
    target: tzoo.data.tokenizer_types:Char
    summary: One token for each character of the training text.
  byte:
    target: tzoo.data.tokenizer_types:Byte
    summary: One token for each byte of UTF-8.
  bpe:
    target: tzoo.data.tokenizer_types:Bpe
    summary: Byte-pair encoding, trained on the training text.
    paper: Sennrich et al. (2016), arXiv:1508.07909

optimizer:
  adamw:
    target: tzoo.training.optimizers:AdamW
    summary: Adam with decoupled weight decay.
    paper: Loshchilov and Hutter (2019), arXiv:1711.05101
  muon:
    target: tzoo.training.optimizers:Muon
    summary: Orthogonalized momentum on the blocks' matrices, AdamW elsewhere.
    paper: Jordan et al. (2024), kellerjordan.github.io/posts/muon
  sgd:
    target: tzoo.training.optimizers:Sgd
    summary: Stochastic gradient descent with momentum.

schedule:
  cosine:
    target: tzoo.training.schedules:Cosine
    summary: Warm-up, then half a cosine.
    paper: Loshchilov and Hutter (2017), arXiv:1608.03983
  linear:
    target: tzoo.training.schedules:Linear
    summary: Warm-up, then a straight line.
  inverse_sqrt:
    target: tzoo.training.schedules:InverseSqrt
    summary: Warm-up, then the inverse square root of the step.
    paper: Vaswani et al. (2017), arXiv:1706.03762
  constant:
    target: tzoo.training.schedules:Constant
    summary: Warm-up, then no decay.
  wsd:
    target: tzoo.training.schedules:WarmupStableDecay
    summary: Warm-up, a plateau, then a short decay. A finished run can be extended.
    paper: Hägele et al. (2024), arXiv:2405.18392
