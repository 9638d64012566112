"""Tiny tokenizers, in the files and with the quirks that published checkpoints have."""

import json

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

SENTENCE = "the cat sat in paris and a dog ran to new york hello world it is not big"
WORDS = SENTENCE.split()
LETTERS = "abcdefghijklmnopqrstuvwxyzAHMPST0123456789.,!?'\"()<>/[]|_-未"


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def _template(tokenizer, single, pair):
    named = {word.partition(":")[0] for word in pair.split() if not word.startswith("$")}
    ids = [(token, tokenizer.token_to_id(token)) for token in named]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, ids)


def _merges(words):
    return [*dict.fromkeys((word[:n], word[n]) for word in words for n in range(1, len(word)))]


def word_pieces():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*special, *WORDS, *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    tokenizer = Tokenizer(models.WordPiece(_numbered(tokens), unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    _template(tokenizer, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1")
    return tokenizer


def byte_pairs(special):
    merges = _merges([f"Ġ{word}" for word in WORDS])
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE(_numbered(tokens), merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(it, lstrip=it == "<mask>") for it in special])
    if "<s>" in special:
        tokenizer.post_processor = processors.RobertaProcessing(
            ("</s>", 2), ("<s>", 0), True, False
        )
    return tokenizer


def unigram(special, single, pair):
    """As FLAN-T5's file has it: without the split at white space that `transformers` adds."""
    pieces = [*special, "▁", *(f"▁{word}" for word in WORDS), *LETTERS]
    scored = [(piece, -2.0 - index / 100) for piece, index in _numbered(pieces).items()]
    tokenizer = Tokenizer(models.Unigram(scored, special.index("<unk>")))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    _template(tokenizer, single, pair)
    return tokenizer


def albert():
    special = ["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer = unigram(special, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1")
    steps = [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def llama_2(special=("<unk>", "<s>", "</s>"), start="<s>"):
    """Its file puts a space after every special token, and its class does not."""
    merges = _merges([f"▁{word}" for word in WORDS])
    raw = [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = _numbered([*special, *raw, "▁", *LETTERS, *map("".join, merges)])
    model = models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    tokenizer.add_special_tokens(list(special))
    _template(tokenizer, f"{start} $A", f"{start} $A {start}:1 $B:1")
    return tokenizer


def gemma():
    tokenizer = llama_2(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"], "<bos>")
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def framed(special, single, pair):
    tokenizer = byte_pairs(special)
    _template(tokenizer, single, pair)
    return tokenizer


_BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_NEOX = ["<|padding|>", "<a>", "<|endoftext|>"]
_QWEN = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
_AS_IT_IS = {"tokenizer_class": "PreTrainedTokenizerFast"}
_ROBERTA = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_FILES = {
    "bert": (word_pieces, {}),
    "distilbert": (word_pieces, {}),
    "albert": (albert, {}),
    "roberta": (lambda: byte_pairs(_ROBERTA), {}),
    "longformer": (lambda: byte_pairs(_ROBERTA), {}),
    "xlm-roberta": (lambda: unigram(_ROBERTA, "<s> $A </s>", "<s> $A </s> </s> $B </s>"), {}),
    "gpt2": (lambda: byte_pairs(["<a>", "<b>", "<|endoftext|>"]), {}),
    "llama": (llama_2, _LLAMA | {"tokenizer_class": "LlamaTokenizer"}),
    "mistral": (llama_2, _LLAMA | {"tokenizer_class": "LlamaTokenizer"}),
    "qwen2": (lambda: byte_pairs(_QWEN), {"tokenizer_class": "LlamaTokenizerFast"}),
    "qwen3": (lambda: byte_pairs(_QWEN), {"eos_token": "<|im_end|>", "unk_token": None}),
    "gemma3_text": (gemma, {"tokenizer_class": "GemmaTokenizer"}),
    "olmo2": (lambda: byte_pairs(_NEOX), {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<a>"}),
    "gpt_neox": (lambda: framed(_NEOX, "<a> $A", "<a> $A $B"), {}),
    "mamba2": (lambda: byte_pairs(_NEOX), {}),
    "modernbert": (
        lambda: framed(_BERT, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]"),
        _AS_IT_IS | {f"{it[1:-1].lower()}_token": it for it in _BERT},
    ),
    "bart": (lambda: byte_pairs(_ROBERTA), {}),
    "t5": (
        lambda: unigram(["<pad>", "</s>", "<unk>", "<extra_id_0>"], "$A </s>", "$A </s> $B </s>"),
        {"extra_ids": 1, "clean_up_tokenization_spaces": True},
    ),
}


def write_tokenizer(model_type, folder, added=(), **settings):
    """Returns the size of its vocabulary."""
    build, usual = _FILES[model_type]
    tokenizer = build()
    tokenizer.add_special_tokens(list(added))
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return tokenizer.get_vocab_size()
