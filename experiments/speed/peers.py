"""A workload's model in other libraries, each with the loss of a batch.

Layers, positions, activations, dropout and tying are those of tzoo's model, with one exception in
the peer's favour: x-transformers has no biases in attention and norms, and no token types.
`fused` asks for torch's fused attention or for the plain formula; None leaves the default.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from workload import CLASSES, PATCH, Workload

Peer = tuple[nn.Module, Callable[..., Tensor]]
LABEL_SMOOTHING = 0.1  # tzoo's default for seq2seq
_ACTIVATIONS = {"gelu": nn.GELU, "relu": nn.ReLU}


def _loss(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), label_smoothing=smoothing)


def _shifted(targets: Tensor) -> Tensor:
    """Padding comes last, so a causal decoder needs no mask for it."""
    return F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=1)


def transformers(work: Workload, fused: bool | None = None) -> Peer:
    import transformers as hf

    hf.logging.set_verbosity_error()
    common = {"attn_implementation": "eager"} if fused is False else {}
    sizes = {
        "hidden_size": work.dim,
        "num_hidden_layers": work.depth,
        "num_attention_heads": work.heads,
        "intermediate_size": work.hidden,
        "hidden_act": work.activation,
    }
    text = sizes | {"vocab_size": work.vocab, "max_position_embeddings": work.length}
    if work.family == "dual_encoder":
        image = sizes | {"image_size": work.length, "patch_size": PATCH}
        towers = {"text_config": text, "vision_config": image, "projection_dim": work.dim}
        clip = hf.CLIPModel(hf.CLIPConfig(**towers, **common))
        return (
            clip,
            lambda pixel_values, input_ids, **_: (
                clip(input_ids, pixel_values, return_loss=True).loss
            ),
        )
    if work.family == "encoder":
        text["hidden_dropout_prob"] = work.dropout
        text["attention_probs_dropout_prob"] = work.attention_dropout
        model = hf.BertForMaskedLM(hf.BertConfig(**text, **common))
    else:
        text |= {"n_inner": work.hidden, "activation_function": work.activation}
        text |= {"resid_pdrop": work.dropout, "embd_pdrop": work.dropout}
        text |= {"attn_pdrop": work.attention_dropout, "use_cache": False}
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**text, **common))
    return model, lambda input_ids, targets, **_: _loss(model(input_ids).logits, targets)


def timm(work: Workload, fused: bool | None = None) -> Peer:
    from timm.layers import set_fused_attn
    from timm.models.vision_transformer import VisionTransformer

    set_fused_attn(fused is not False)
    sizes = {"embed_dim": work.dim, "depth": work.depth, "num_heads": work.heads}
    model = VisionTransformer(
        work.length, PATCH, num_classes=CLASSES, mlp_ratio=work.expansion, **sizes
    )
    return model, lambda pixel_values, targets: _loss(model(pixel_values), targets)


def torch_transformer(work: Workload, fused: bool | None = None) -> Peer:
    sizes = work.dim, work.heads, work.depth, work.depth, work.hidden, work.dropout
    stacks = nn.Transformer(*sizes, work.activation, batch_first=True, norm_first=True)
    for module in stacks.modules():  # its one rate would also go where the workload has none
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = work.attention_dropout
    for layer in (*stacks.encoder.layers, *stacks.decoder.layers):
        layer.dropout = nn.Identity()
    table = nn.Embedding(work.vocab, work.dim)
    nn.init.normal_(table.weight, std=work.dim**-0.5)
    model = nn.ModuleList([table, stacks])
    angles = torch.arange(work.length)[:, None] / 1e4 ** (torch.arange(0, work.dim, 2) / work.dim)
    model.register_buffer("sinusoids", torch.cat([angles.sin(), angles.cos()], 1))
    model.register_buffer("future", torch.ones(work.length, work.length, dtype=torch.bool).triu(1))

    def embed(ids: Tensor) -> Tensor:
        x = table(ids) * work.dim**0.5 + model.sinusoids[: ids.shape[1]]
        return F.dropout(x, work.dropout)

    def loss_of(input_ids: Tensor, attention_mask: Tensor, targets: Tensor) -> Tensor:
        padding, length = attention_mask == 0, targets.shape[1]
        hidden = stacks(
            embed(input_ids),
            embed(_shifted(targets)),
            tgt_mask=model.future[:length, :length],
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
            tgt_is_causal=True,
        )
        return _loss(F.linear(hidden, table.weight), targets, LABEL_SMOOTHING)

    if fused is False:  # for this process, which runs one contender
        torch.backends.cuda.enable_flash_sdp(False)  # it governs a CPU's kernel too
    return model, loss_of


def x_transformers(work: Workload, fused: bool | None = None, **changes: Any) -> Peer:
    import x_transformers as x

    attention = {"dim_head": work.dim // work.heads, "flash": bool(fused)}
    attention |= {"dropout": work.attention_dropout, "sublayer_dropout": work.dropout}
    options = {"dim": work.dim, "depth": work.depth, "heads": work.heads, "verbose": False}
    options |= {f"attn_{key}": value for key, value in attention.items()}
    options |= {"ff_mult": work.expansion, "ff_sublayer_dropout": work.dropout}
    options["ff_custom_activation"] = _ACTIVATIONS[work.activation]()
    options |= {
        "rotary": {"rotary_pos_emb": True, "rotary_emb_dim": attention["dim_head"]},
        "alibi": {"alibi_pos_bias": True},
        "relative": {"rel_pos_bias": True},
    }.get(work.position, {})
    if work.attention == "top_k":
        options["attn_sparse_topk"] = 8

    def stack(kind: type, table: nn.Module | None = None, **more: Any) -> nn.Module:
        return x.TransformerWrapper(
            attn_layers=kind(**options | more | changes),
            num_tokens=work.vocab,
            max_seq_len=work.length,
            token_emb=table,
            emb_dropout=work.dropout,
            post_emb_norm=work.family == "encoder",
            use_abs_pos_emb=work.position in ("learned", "sinusoidal"),
            scaled_sinu_pos_emb=work.position == "sinusoidal",
            return_only_embed=True,  # its own tied head spends a pass over the logits on a scale
        )

    if work.family == "seq2seq":
        encoder = stack(x.Encoder)
        decoder = stack(x.Decoder, encoder.token_emb, cross_attend=True)
        table = encoder.token_emb.emb

        def loss_of(input_ids: Tensor, attention_mask: Tensor, targets: Tensor) -> Tensor:
            real = attention_mask != 0
            source = encoder(input_ids, mask=real)
            hidden = decoder(_shifted(targets), context=source, context_mask=real)
            return _loss(F.linear(hidden, table.weight), targets, LABEL_SMOOTHING)

        return nn.ModuleList([encoder, decoder]), loss_of
    bert = work.family == "encoder"
    body = stack(x.Encoder, pre_norm=False) if bert else stack(x.Decoder)
    output = nn.Linear(work.dim, work.vocab, bias=bert)
    output.weight = body.token_emb.emb.weight
    transform = [nn.Linear(work.dim, work.dim), nn.GELU(), nn.LayerNorm(work.dim)] if bert else []
    model = nn.Sequential(body, *transform, output)
    return model, lambda input_ids, targets, **_: _loss(model(input_ids), targets)


def x_transformers_masked(work: Workload, fused: bool | None = None) -> Peer:
    """Its one window that trains on a CPU: an N x N mask. FlexAttention has no backward there."""
    return x_transformers(work, fused, attn_max_attend_past=work.attention["window"] - 1)


def x_transformers_local(work: Workload, fused: bool | None = None) -> Peer:
    """With the window of another library, local-attention, plugged in as its kernel.

    It sees one key more than tzoo's, at no cost; a window of one less would misalign its blocks.
    """
    from local_attention import LocalAttention

    exact = {"exact_windowsize": True, "use_rotary_pos_emb": False, "autopad": True}
    window = LocalAttention(work.attention["window"], causal=True, **exact)

    def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None = None) -> Tensor:
        return window(q, k, v)

    return x_transformers(work, True, attn_flash_fn=attend)
