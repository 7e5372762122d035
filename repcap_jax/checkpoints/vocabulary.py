"""The text of each token id, and the id of a word."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from repcap_jax.checkpoints.files import Files, read_file, read_json, where
from repcap_jax.errors import InputError, SourceError

FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "added_tokens.json")

# Byte-level BPE writes each byte as a visible character: its own if it has one, else 256 and up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class Vocabulary:
    """Tokens by id, as text: " king" for Ġking or ▁king.

    Attributes:
        tokenizer: Has `encode` and `decode`. None where the source gives only a list of tokens.
    """

    def __init__(
        self, pieces: Mapping[int, str], tokenizer: Any = None, *, byte_level: bool = False
    ) -> None:
        self._pieces, self.tokenizer, self._byte_level = pieces, tokenizer, byte_level

    def __contains__(self, token_id: int) -> bool:
        return token_id in self._pieces

    def text(self, token_id: int) -> str | None:
        """None for a row that has no token."""
        piece = self._pieces.get(token_id)
        if piece is None:
            return None
        if self._byte_level and all(character in _BYTES for character in piece):
            return bytes(map(_BYTES.__getitem__, piece)).decode(errors="backslashreplace")
        return piece if self._byte_level else piece.replace("▁", " ")

    @functools.cached_property
    def _ids(self) -> dict[str | None, int]:
        backwards = sorted(self._pieces, reverse=True)  # so the lowest id of a text wins
        return {self._pieces[i]: i for i in backwards} | {self.text(i): i for i in backwards}

    def find(self, word: str) -> int:
        """The id of `word`. Its form in running text, after a space, wins over the bare one."""
        if not word:
            raise InputError("The token is empty. Give a word, or a row's id.")
        forms = [f" {word}", word] if word[0].isalnum() else [word, f" {word}"]
        for form in forms:
            if form in self._ids:
                return self._ids[form]
        if self.tokenizer is None:
            raise InputError(f"{word!r} is not a single token. Give another word, or a row's id.")
        # The tokenizer may change case or strip accents.
        splits = [self.tokenizer.encode(form, add_special_tokens=False).ids for form in forms]
        ids = min(splits, key=len)
        unknown = any(re.fullmatch(r"(?i)\W+unk\W+", self.text(i) or "") for i in ids)
        if unknown or not ids:
            raise InputError(
                f"{word!r} is not in the vocabulary. Give another word, or a row's id."
            )
        if len(ids) > 1:
            parts = ", ".join(f"{self.text(i)!r} (id {i})" for i in ids)
            raise InputError(
                f"{word!r} is not a single token, but {len(ids)} tokens: {parts}. "
                "Give one of those, or another word."
            )
        return ids[0]


def from_list(tokens: Iterable[str], *, byte_level: bool = False) -> Vocabulary:
    return Vocabulary(dict(enumerate(tokens)), byte_level=byte_level)


def from_gguf(reader: Any) -> Vocabulary | None:
    tokens, kinds, model = (
        reader.get_field(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type", "model")
    )
    if tokens is None:
        return None
    pieces = {
        n: bytes(tokens.parts[i]).decode(errors="backslashreplace")
        for n, i in enumerate(tokens.data)
    }
    # Converters fill the padding rows with made-up tokens of the kind "unused".
    for n, kind in enumerate(kinds.contents() if kinds else ()):
        if kind == 5 and pieces.get(n, "").startswith("[PAD"):
            del pieces[n]
    return Vocabulary(pieces, byte_level=model is not None and model.contents() == "gpt2")


def from_files(files: Files) -> Vocabulary | None:
    present = files.names()
    if "tokenizer.json" in present:
        return _from_tokenizer(files, "tokenizer.json")
    if "vocab.json" in present:
        ids = read_json(files, "vocab.json")
    elif "vocab.txt" in present:
        text = read_file(files, "vocab.txt").decode(errors="replace").removesuffix("\n")
        ids = {line.removesuffix("\r"): n for n, line in enumerate(text.split("\n"))}
    else:
        return None
    if "added_tokens.json" in present:
        ids |= read_json(files, "added_tokens.json")
    pieces = {n: piece for piece, n in ids.items() if isinstance(n, int)}
    return Vocabulary(pieces, byte_level="Ġ" in ids)


def _from_tokenizer(files: Files, name: str) -> Vocabulary:
    import tokenizers

    document, path = read_json(files, name), where(files, name)
    text = read_file(files, name).decode(errors="replace").removeprefix("\ufeff")
    if document.get("padding") or document.get("truncation"):  # one word would become 128 ids
        text = json.dumps(document | {"padding": None, "truncation": None})
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0
    except Exception as error:  # before 1.0 it raises no narrower type
        raise SourceError(
            f"{path} cannot be loaded: {error}. Download or save it again."
        ) from error
    byte_level = '"ByteLevel"' in json.dumps(
        [document.get("decoder"), document.get("pre_tokenizer")]
    )
    pieces = {n: piece for piece, n in tokenizer.get_vocab().items()}
    return Vocabulary(pieces, tokenizer, byte_level=byte_level)
