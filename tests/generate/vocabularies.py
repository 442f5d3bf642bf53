"""Small tokenizers of the three common kinds, as the JSON that both interfaces of `tokenizers` read."""

import json
from itertools import count

SPECIAL = ["<unk>", "<s>", "</s>"]
BEGIN, END = 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_WORDS = ["the", "cat", "sat", "on", "mat", "end"]


def _spelling_of_bytes():
    """Byte-level vocabularies write each byte as a visible character."""
    spare = count(256)
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]


def _bpe(alphabet, words, **settings):
    """Each word is merged from the left."""
    merges = dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word)))
    tokens = dict.fromkeys([*SPECIAL, *alphabet, *map("".join, merges)])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return {"type": "BPE", "vocab": vocabulary, "merges": list(map(" ".join, merges)), **settings}


def _around(*parts):
    """A post-processor that writes special tokens around the text, "A"."""
    layout = [{"Sequence" if part in "AB" else "SpecialToken": {"id": part, "type_id": 0}} for part in parts]
    special = {part: {"id": part, "ids": [index], "tokens": [part]} for index, part in enumerate(SPECIAL)}
    pair = [*layout, {"Sequence": {"id": "B", "type_id": 0}}]
    return {"type": "TemplateProcessing", "single": layout, "pair": pair, "special_tokens": special}


def byte_level():
    """As GPT-2's. Some tokens end within a character, and one also starts within another."""
    spelling = _spelling_of_bytes()
    words = [f" {word}".encode() for word in _WORDS] + [b"a\xe6", b"\xe6\x97", b"\xa5\xe6"]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = _bpe(spelling, ["".join(spelling[byte] for byte in word) for word in words])
    return {"model": model, "pre_tokenizer": level, "decoder": level}


def byte_fallback():
    """As Llama's and Mistral's: a mark for spaces, bytes for rare characters, and <s> in front."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz.:"]
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {
        "model": _bpe(alphabet, [f"▁{word}" for word in _WORDS], byte_fallback=True, unk_token="<unk>"),
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "decoder": {"type": "Sequence", "decoders": steps},
        "post_processor": _around("<s>", "A"),
    }


def unigram():
    """As T5's, with </s> behind."""
    pieces = [*SPECIAL, *"▁.,?!'mnrstvea", "▁'", "▁n", "▁.", *(f"▁{word}" for word in _WORDS)]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in pieces]}
    return {
        "model": model,
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "post_processor": _around("A", "</s>"),
    }


def write_tokenizer(folder, parts, **settings):
    """`settings` go into tokenizer_config.json."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = [{"id": index, "content": token, **flags} for index, token in enumerate(SPECIAL)]
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": added, **parts}))
    settings = {"bos_token": "<s>", "eos_token": "</s>", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
