import re

import pytest
import torch
import transformers
from torch import nn

import tzoo
from tzoo.blocks.cache import Memory
from tzoo.core import registry
from tzoo.core.options import choose
from tzoo.ops.tokens import Tokens

PRESETS = [name for name, entry in registry.entries("model").items() if entry.options]
BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
LLAMA |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
PUBLISHED = {
    "gpt2": ("gpt2", {}),
    "bert_base": ("bert", {}),
    "distilbert": ("distilbert", {}),
    "albert_base": ("albert", BASE),
    "tinybert": ("bert", {"hidden_size": 312, "intermediate_size": 1200, "num_hidden_layers": 4}),
    "t5_small": ("t5", {}),
    "vit_base": ("vit", {}),
    # The published table has two more rows, which no position reads.
    "longformer_base": (
        "longformer",
        {"vocab_size": 50265, "max_position_embeddings": 4096, "type_vocab_size": 1},
    ),
    "bigbird_base": ("big_bird", {}),
    "llama_style": ("llama", LLAMA),
}


def size(model, without="pooler"):
    return sum(weight.numel() for name, weight in model.named_parameters() if without not in name)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_has_as_many_parameters_as_in_transformers(name):
    kind, options = PUBLISHED[name]
    with torch.device("meta"):
        theirs = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(kind, **options)
        )
        assert size(tzoo.build(name)) == size(theirs)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_builds_at_the_size_that_its_summary_gives(name):
    options = choose("model", name)
    key, fallback = ("image_size", 32) if options.images else ("vocab_size", 1)
    with torch.device("meta"):
        millions = size(options.changed({key: getattr(options, key) or fallback}).build()) / 1e6
    if stated := re.search(r"([\d.]+)M parameters", registry.entries("model")[name].summary):
        assert float(stated[1]) == round(millions, "." in stated[1])


def test_the_2017_model_shares_one_vocabulary_unless_given_two():
    with torch.device("meta"):
        layers = nn.Transformer(batch_first=True)
        shared = tzoo.build("transformer_base", vocab_size=100)
        separate = tzoo.build("transformer_base", vocab_size=100, target_vocab_size=70)
    final_norms = 4 * 512  # torch adds them; the paper has none
    assert size(shared) == size(layers) - final_norms + 100 * 512
    assert size(separate) == size(shared) + 70 * 512


def as_torch_layer(block):
    ours = block.state_dict()
    names = {"self_attn.in_proj_": "attention.qkv.", "self_attn.out_proj.": "attention.output."}
    names |= {"linear1.": "feedforward.up.", "linear2.": "feedforward.down."}
    norms = ["attention", *["cross_attention"] * block.cross, "feedforward"]
    names |= {f"norm{number}.": f"{name}_norm." for number, name in enumerate(norms, 1)}
    if block.cross:
        names |= {
            "multihead_attn.in_proj_": "qkv.",
            "multihead_attn.out_proj.": "cross_attention.output.",
        }
        for part in ("weight", "bias"):
            maps = [ours[f"cross_attention.{name}.{part}"] for name in ("query", "key_value")]
            ours[f"qkv.{part}"] = torch.cat(maps)
    kind = nn.TransformerDecoderLayer if block.cross else nn.TransformerEncoderLayer
    layer = kind(512, 8, batch_first=True)
    parts = ("weight", "bias")
    layer.load_state_dict({a + part: ours[b + part] for a, b in names.items() for part in parts})
    return layer.eval()


@torch.no_grad()
def test_the_2017_model_matches_the_layers_of_torch():
    model = tzoo.build("transformer_base", vocab_size=20, target_vocab_size=30).eval()
    for vector in (weight for weight in model.parameters() if weight.ndim == 1):
        vector += 0.1 * torch.randn_like(vector)
    source, target = torch.randint(20, (2, 9)), torch.randint(30, (2, 7))
    real = torch.arange(9) < torch.tensor([[9], [4]])

    def embed(table, ids):
        angles = torch.arange(ids.shape[1])[:, None] / 10_000 ** (torch.arange(0, 512, 2) / 512)
        return table(ids) * 512**0.5 + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    memory = embed(model.embedding.table, source)
    for block in model.encoder.blocks:
        memory = as_torch_layer(block)(memory, src_key_padding_mask=~real)
    x = first = embed(model.target_embedding.table, target)
    future = nn.Transformer.generate_square_subsequent_mask(7)
    for block in model.decoder.blocks:
        x = as_torch_layer(block)(x, memory, future, memory_key_padding_mask=~real)

    close = {"atol": 1e-5, "rtol": 0}
    torch.testing.assert_close(model.encode(source, real).hidden[real], memory[real], **close)
    decoded = model.decoder(
        first, Tokens.of(target), memory=Memory(memory, Tokens.of(source, real))
    )
    torch.testing.assert_close(decoded, x, **close)
    torch.testing.assert_close(model(source, real, target), x @ model.output_table().T, **close)
