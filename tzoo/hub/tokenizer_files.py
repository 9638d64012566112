"""A checkpoint's tokenizer, read as `transformers` reads it."""

import logging
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from tzoo.core.errors import TzooError
from tzoo.core.options import parse
from tzoo.data.tokenizer import ROLE_KEYS, Tokenizer, TokenizerConfig
from tzoo.hub.architectures.base import Architecture
from tzoo.hub.checkpoint import CHAT_TEMPLATES, Checkpoint

log = logging.getLogger("tzoo")

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CHAT_KEYS = (
    *("chat_template", "response_template", "chat_control_tokens", "sanitize_control_tokens"),
)
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_NO_LIMIT = 10**8  # `transformers` writes 1e30 for none
# The classes whose vocabulary files are enough. Others, such as BERTweet's, have rules in code.
_WORD_PIECES = ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert")
_BYTE_PAIRS = ("GPT2", "Roberta", "Longformer", "Bart")
_COMPOSED_BYTE_PAIRS = ("GPTNeoX", "Qwen2")  # these compose Unicode characters first
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(
    checkpoint: Checkpoint, architecture: Architecture, positions: int | None
) -> Tokenizer | None:
    """`positions` is the model's own limit, which a `model_max_length` may merely repeat."""
    settings = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
    usual = architecture.roles
    given = {role: settings.get(key, usual.get(role)) for role, key in ROLE_KEYS.items()}
    roles = {role: _content(token) for role, token in given.items() if token}
    added = {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    added = {i: {"content": t} for t, i in checkpoint.json("added_tokens.json").items()} | added
    named = settings.get("tokenizer_class") or checkpoint.json("config.json").get("tokenizer_class")
    kind = _kind(named if named and not architecture.imposes_tokenizer else architecture.tokenizer)
    try:
        backend = _backend(checkpoint, kind, settings, roles)
    except Exception as error:  # the library raises nothing narrower
        raise TzooError(
            f"{checkpoint}: its tokenizer cannot be read ({error}). Download or restore it again."
        ) from None
    if backend is None:
        if settings:
            log.warning(
                "%s: has no tokenizer.json, which a %sTokenizer needs here, so it takes only ids.",
                *(checkpoint, kind),
            )
        return None
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([_added(t) for _, t in sorted(added.items()) if t["content"] not in known])
    roles = {role: token for role, token in roles.items() if backend.token_to_id(token) is not None}
    backend.add_special_tokens(sorted(set(roles.values()) - known))
    backend.no_padding()
    truncation = backend.truncation
    backend.no_truncation()
    unamended = backend.to_str()
    _add_special_tokens(backend, settings, [*added.values()], [*given.values()], known)
    if architecture.follows_tokenizer_class:
        _split_as(backend, kind, settings)
        _frame_as(backend, kind, settings, roles, checkpoint)
    side = {"truncation_side": truncation["direction"]} if truncation else {}
    config = _config(checkpoint, side | settings, backend, kind, positions)
    return Tokenizer(
        backend, roles, None, config, None if backend.to_str() == unamended else unamended
    )


def require_class(tokenizer: Tokenizer, architecture: Architecture) -> None:
    """Refuses a tokenizer that the architecture's own class would rebuild with other rules."""
    backend = tokenizer.new_backend()
    own = backend.to_str()
    _split_as(backend, _kind(architecture.tokenizer), {})
    if backend.to_str() != own or not isinstance(backend.model, models.BPE):
        raise TzooError(
            f"this model is a '{architecture.model_type}', whose text transformers always splits "
            f"as its {architecture.tokenizer} does, and this tokenizer does not. To export the "
            "weights alone, set model.tokenizer = None."
        )


def _kind(class_name: str) -> str:
    return class_name.removesuffix("Fast").removesuffix("Tokenizer")


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _added(token: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    given = {} if isinstance(token, str) else {f: token[f] for f in _TOKEN_FLAGS if f in token}
    return AddedToken(_content(token), **given | flags)


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The usual special tokens and a model's own, such as `image_token`."""
    named = {key: it for key, it in settings.items() if key.endswith("_token")}
    return {key: it for key, it in named.items() if isinstance(it, str | dict)}


def _add_special_tokens(
    backend: tokenizers.Tokenizer,
    settings: Mapping[str, Any],
    added: list[dict[str, Any]],
    named: list[Any],
    in_file: set[str],
) -> None:
    """All that the config names, with its flags: `lstrip` takes the space before a token."""
    flagged = [token for token in added if len(token) > 1]
    backend.add_tokens([*map(_added, flagged)])
    settled = in_file | {*map(_content, flagged)}
    lists = (settings.get(key) or () for key in _LISTS)
    further = [it for each in lists for it in (each.values() if isinstance(each, dict) else each)]
    for token in filter(None, (*named, *_named_tokens(settings).values(), *further)):
        if _content(token) not in settled and backend.token_to_id(_content(token)) is not None:
            backend.add_special_tokens([_added(token, special=True)])
            settled.add(_content(token))


def _backend(
    checkpoint: Checkpoint, kind: str, settings: Mapping[str, Any], roles: Mapping[str, str]
) -> tokenizers.Tokenizer | None:
    folder = checkpoint.folder
    if (folder / "tokenizer.json").exists():
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    elif (folder / "vocab.txt").exists() and kind in _WORD_PIECES:
        pieces = models.WordPiece.from_file(str(folder / "vocab.txt"), unk_token=roles["unknown"])
        backend = tokenizers.Tokenizer(pieces)
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        backend.post_processor = processors.BertProcessing(*_frame(backend, roles))
    elif (folder / "vocab.json").exists() and kind in (*_BYTE_PAIRS, *_COMPOSED_BYTE_PAIRS):
        files = str(folder / "vocab.json"), str(folder / "merges.txt")
        backend = tokenizers.Tokenizer(models.BPE.from_file(*files))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        if "cls" in roles:
            (sep, cls), space = _frame(backend, roles), settings.get("add_prefix_space", False)
            backend.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=space)
    else:
        return None
    # Where the two files disagree, `transformers` follows tokenizer_config.json.
    if isinstance(cleaner := backend.normalizer, normalizers.BertNormalizer):
        backend.normalizer = normalizers.BertNormalizer(
            cleaner.clean_text,
            settings.get("tokenize_chinese_chars", cleaner.handle_chinese_chars),
            settings.get("strip_accents", cleaner.strip_accents),
            settings.get("do_lower_case", cleaner.lowercase),
        )
    space = settings.get("add_prefix_space")
    if space is not None and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = space
    return backend


def _frame(backend: tokenizers.Tokenizer, roles: Mapping[str, str]) -> list[tuple[str, Any]]:
    return [(roles[role], backend.token_to_id(roles[role])) for role in ("sep", "cls")]


def _split_as(backend: tokenizers.Tokenizer, kind: str, settings: Mapping[str, Any]) -> None:
    """These classes of `transformers` take the vocabulary from the file, and split in their way."""
    space = settings.get("add_prefix_space")
    if kind in ("T5", "XLMRoberta", "Albert") and isinstance(backend.model, models.Unigram):
        scheme = "never" if space is False and kind != "T5" else "always"
        words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(words)
        backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    elif kind == "Llama" and getattr(backend.model, "byte_fallback", False):
        scheme = "never" if space is False else "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (space is not False))
    elif kind in _BYTE_PAIRS and isinstance(backend.decoder, decoders.ByteLevel):
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(space))
    elif kind in _COMPOSED_BYTE_PAIRS:
        backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(space), use_regex=kind != "Qwen2")
        split = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
        backend.pre_tokenizer = (
            pre_tokenizers.Sequence([split, as_bytes]) if kind == "Qwen2" else as_bytes
        )


def _frame_as(
    backend: tokenizers.Tokenizer,
    kind: str,
    settings: Mapping[str, Any],
    roles: Mapping[str, str],
    checkpoint: Checkpoint,
) -> None:
    """The classes that put their own start and end tokens around a text, or none."""
    if kind == "GPTNeoX" and backend.num_special_tokens_to_add(False):
        backend.post_processor = processors.ByteLevel()
    if (
        kind in ("GPT2", *_COMPOSED_BYTE_PAIRS)
        and not (checkpoint.folder / "tokenizer.json").exists()
    ):
        first, last = (
            [roles[role]] if settings.get(key) and role in roles else []
            for role, key in (("start", "add_bos_token"), ("end", "add_eos_token"))
        )
        if first or last:
            second = [f"{token}:1" for token in (*first, "$B", *last)]
            backend.post_processor = processors.TemplateProcessing(
                single=[*first, "$A", *last],
                pair=[*first, "$A", *last, *second],
                special_tokens=[(token, backend.token_to_id(token)) for token in {*first, *last}],
            )


def _config(
    checkpoint: Checkpoint,
    settings: Mapping[str, Any],
    backend: tokenizers.Tokenizer,
    kind: str,
    positions: int | None,
) -> TokenizerConfig:
    length = settings.get("model_max_length", settings.get("max_len"))
    # `transformers` leaves the spaces of a BPE alone, since they are the text's own.
    may_clean = not isinstance(backend.model, models.BPE) or settings.get(_CLEANS_BPE)
    extras: dict[str, Any] = {
        key: _content(token)
        for key, token in _named_tokens(settings).items()
        if key not in ROLE_KEYS.values()
    }
    for key in (*_CHAT_KEYS, *_LISTS, _CLEANS_BPE):
        if value := settings.get(key):
            extras[key] = (
                [*map(_content, value)] if key in _LISTS and type(value) is list else value
            )
    config = {
        "split_special_tokens": settings.get("split_special_tokens") or False,
        "clean_up_tokenization_spaces": may_clean and settings.get("clean_up_tokenization_spaces"),
        "model_max_length": length if length and length < (positions or _NO_LIMIT) else None,
        "truncation_side": settings.get("truncation_side"),
        "padding_side": settings.get(
            "padding_side", "left" if kind in ("Llama", "Gemma") else None
        ),
        "extras": extras | _chat_templates(checkpoint),
    }
    config = {key: value for key, value in config.items() if value is not None}
    return parse(TokenizerConfig, config, f"{checkpoint}/tokenizer_config.json")


def _chat_templates(checkpoint: Checkpoint) -> dict[str, Any]:
    """Those in files of their own, in the form that tokenizer_config.json has for them."""
    found = (file for pattern in CHAT_TEMPLATES for file in sorted(checkpoint.folder.glob(pattern)))
    files = {"default" if file.parent == checkpoint.folder else file.stem: file for file in found}
    templates = [{"name": name, "template": f.read_text("utf-8")} for name, f in files.items()]
    if list(files) == ["default"]:
        return {"chat_template": templates[0]["template"]}
    return {"chat_template": templates} if templates else {}
