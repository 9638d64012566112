"""Tables between a vocabulary's ids and the bytes or characters that they stand for."""

import json
import re
import sys
from typing import Any

import numpy as np
import tokenizers


def byte_symbols() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary, as in GPT-2."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


def code_points(text: str) -> np.ndarray:
    if text.isascii():
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def pieces(
    backend: tokenizers.Tokenizer, spec: dict[str, Any], special_ids: frozenset[int]
) -> list[bytes]:
    vocabulary = {i: token for token, i in backend.get_vocab().items()}
    ids = sorted(vocabulary.keys() - special_ids)
    byte_level = '"ByteLevel"' in json.dumps(spec["decoder"])
    byte_of = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
    # After another token, since a decoder may treat a text's first one differently.
    lead = next((i for i in ids if vocabulary[i].isascii() and vocabulary[i].isalnum()), ids[0])
    before, *texts = backend.decode_batch([[lead], *([lead, i] for i in ids)])
    pieces = [b""] * size(backend)
    for index, text in zip(ids, texts, strict=True):
        token = vocabulary[index]
        if byte_level and byte_of.keys() >= set(token):
            pieces[index] = bytes(map(byte_of.__getitem__, token))
        elif re.fullmatch("<0x[0-9A-F]{2}>", token):
            pieces[index] = bytes.fromhex(token[3:5])
        else:
            pieces[index] = text.removeprefix(before).encode()
    return pieces


def token_bytes(
    backend: tokenizers.Tokenizer,
    spec: dict[str, Any],
    special_ids: frozenset[int],
    by_symbol: bool,
) -> np.ndarray:
    """`by_symbol` if each token is one byte or character, and so holds no mark of a space."""
    byte_level = '"ByteLevel"' in json.dumps(spec["decoder"])
    inner = spec["model"].get("continuing_subword_prefix")
    sizes = np.zeros(size(backend), np.int64)
    for token, index in backend.get_vocab().items():
        if byte_level or (len(token) == 1 and by_symbol):
            sizes[index] = len(token if byte_level else token.encode())
        elif re.fullmatch("<0x[0-9A-F]{2}>", token):
            sizes[index] = 1
        elif inner:
            sizes[index] = len(f" {token}".removeprefix(f" {inner}").encode())
        else:
            sizes[index] = len(token.replace("▁", " ").encode())
    sizes[list(special_ids)] = 0
    return sizes


def symbol_table(spec: dict[str, Any], unknown_id: int | None) -> np.ndarray | None:
    """None unless the tokenizer that `spec` describes gives each byte or code point one id."""
    model, splitter = spec["model"], spec["pre_tokenizer"]
    plain = all(token["special"] for token in spec["added_tokens"]) and not spec["normalizer"]
    if not plain or model.get("merges") != [] or model["byte_fallback"] or model["fuse_unk"]:
        return None
    if splitter is None and unknown_id is not None:
        table = np.full(sys.maxunicode + 1, unknown_id, np.int32)
        letters = [token for token in model["vocab"] if len(token) == 1]
        table[[*map(ord, letters)]] = [model["vocab"][letter] for letter in letters]
        return table
    if splitter and splitter["type"] == "ByteLevel" and not splitter["add_prefix_space"]:
        ids = [model["vocab"].get(symbol) for symbol in byte_symbols()]
        return None if None in ids else np.array(ids, np.int32)
    return None


def size(backend: tokenizers.Tokenizer) -> int:
    return max(backend.get_vocab().values()) + 1
