"""From text to tokens and back. These need no model, and also run with tokenizers 0.x from tests/models."""

import json
import random

import pytest

import tolva
from tests.generate.vocabularies import BEGIN, END, byte_fallback, byte_level, unigram, write_tokenizer
from tolva._generate.tokenizer import Tokenizer
from tolva._generate.transcript import Transcript, ends_in_stop

LETTERS = ["the", " cat", " ", "a", "\n", "é", "日", "本", "😀", "👩‍🔬", "\ufffd", ".", "</s>"]


@pytest.fixture
def make(tmp_path):
    return lambda parts, **settings: Tokenizer(write_tokenizer(tmp_path, parts, **settings))


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def pieces_of(tokenizer, tokens, preceding=(), stops=()):
    transcript, pieces = Transcript(tokenizer, preceding, stops), []
    for token in tokens:
        transcript.extend([token])
        pieces.append(transcript.take())
    transcript.finish()
    return [*pieces, transcript.take()]


def test_special_tokens_are_added_as_the_tokenizer_says(make):
    llama = make(byte_fallback())
    assert llama.encode("the cat", add_special_tokens=True) == [BEGIN, *plain(llama, "the cat")]
    assert llama.end_token == END
    t5 = make(unigram())
    assert t5.encode("the cat", add_special_tokens=True) == [*plain(t5, "the cat"), END]


def test_saved_truncation_and_padding_are_ignored(make):
    expected = [plain(make(byte_level()), text) for text in ("a", "x" * 20)]
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 8},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<unk>",
    }
    tokenizer = make(byte_level() | {"truncation": truncation, "padding": padding})
    assert [plain(tokenizer, text) for text in ("a", "x" * 20)] == expected


def test_special_tokens_may_be_objects_or_in_the_older_file(tmp_path):
    write_tokenizer(tmp_path, byte_level(), eos_token=None, bos_token={"content": "<s>"}, add_bos_token=True)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    assert Tokenizer(tmp_path).special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_files_may_start_with_a_byte_order_mark(tmp_path):
    for path in write_tokenizer(tmp_path, byte_level()).iterdir():
        path.write_text(path.read_text(), "utf-8-sig")
    assert Tokenizer(tmp_path).end_token == END


@pytest.mark.parametrize("contents", [b"", b"{}", b"\xff", b"version https://git-lfs.github.com/spec/v1"])
def test_a_broken_tokenizer_is_named(contents, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(contents)
    with pytest.raises(tolva.ModelError, match=r"tokenizer\.json is not a tokenizer"):
        Tokenizer(tmp_path)


def test_a_lone_surrogate_is_refused(make):
    with pytest.raises(tolva.InputError, match="surrogates"):
        plain(make(byte_level()), "a\ud800")


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_pieces_are_whole_characters_and_join_to_the_text(kind, make):
    tokenizer, chance = make(kind()), random.Random(0)
    for _ in range(300):
        tokens = plain(tokenizer, "".join(chance.choices(LETTERS, k=chance.randrange(12))))
        assert "".join(pieces_of(tokenizer, tokens)) == tokenizer.decode(tokens)


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_a_character_comes_with_its_last_byte(kind, make):
    tokenizer = make(kind())
    tokens = plain(tokenizer, "😀😀")[-8:]
    assert pieces_of(tokenizer, tokens) == ["", "", "", "😀", "", "", "", "😀", ""]


@pytest.mark.parametrize(
    ("kind", "choices"), [(byte_level, range(300)), (byte_level, range(131, 250)), (unigram, range(30))]
)
def test_any_tokens_give_the_librarys_text(kind, choices, make):
    tokenizer, chance = make(kind()), random.Random(1)
    for _ in range(200):
        tokens = chance.choices(choices, k=chance.randrange(40))
        assert "".join(pieces_of(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_a_character_that_is_cut_off_does_not_spoil_those_before_it(make):
    tokenizer = make(byte_fallback())
    assert "".join(pieces_of(tokenizer, plain(tokenizer, "a日本")[:-2])) == "a日\ufffd"


@pytest.mark.parametrize("prompt", ["the", "the日", "the\n", "the</s>"])
def test_a_continuation_keeps_its_leading_space(prompt, make):
    tokenizer = make(byte_fallback())
    cat = plain(tokenizer, "cat")
    assert "".join(pieces_of(tokenizer, cat, plain(tokenizer, prompt))) == " cat"
    assert "".join(pieces_of(tokenizer, cat, [BEGIN])) == "cat"


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
@pytest.mark.parametrize("token", [END, 3 + 0x0A, 3 + 0x80, 3 + 0xE6, 270])
def test_the_work_for_a_token_does_not_grow_with_the_text(kind, token, make, monkeypatch):
    tokenizer, lengths = make(kind()), []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda tokens: lengths.append(len(tokens)) or decode(tokens))
    assert "".join(pieces_of(tokenizer, [token] * 500, stops=["xyz"])) == decode([token] * 500)
    assert max(lengths) <= 10 and len(lengths) < 10 * 500


def test_spaces_are_tidied_where_the_settings_ask(make):
    tokenizer, chance = make(unigram(), clean_up_tokenization_spaces=True), random.Random(2)
    assert (
        "".join(pieces_of(tokenizer, plain(tokenizer, "the cat 's mat , sat n't .")))
        == "the cat's mat, satn't."
    )
    for _ in range(500):
        tokens = chance.choices([3, 3, 3, *range(22)], k=20)
        expected = tokenizer.decode(tokens)
        for phrase in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"):
            expected = expected.replace(phrase, phrase.strip())
        assert "".join(pieces_of(tokenizer, tokens)) == expected
    assert not make(byte_level(), clean_up_tokenization_spaces=True).tidies_spaces


def test_what_may_begin_a_stop_string_is_held_back(make):
    tokenizer = make(byte_level())
    tokens = plain(tokenizer, " the cat sat the mat end")
    assert pieces_of(tokenizer, tokens, stops=["he m"]) == [" t", "he cat", " sat", " t", "", "", ""]
    assert pieces_of(tokenizer, tokens[:1], stops=["he m"]) == [" t", "he"]


def test_the_text_ends_before_the_first_stop_string_that_is_complete(make):
    tokenizer, chance = make(byte_level()), random.Random(3)
    letters = ["a", "a", "b", "日", " the"]
    for _ in range(300):
        tokens = plain(tokenizer, "".join(chance.choices(letters, k=20)))
        stops = ["".join(chance.choices(letters, k=chance.randint(2, 4))) for _ in range(2)]
        for count in range(1, len(tokens) + 1):
            text = tokenizer.decode(tokens[:count])
            places = [text.index(stop) for stop in stops if stop in text]
            assert ends_in_stop(tokenizer, (), tokens[:count], stops) == bool(places)
            if places:
                break
        assert "".join(pieces_of(tokenizer, tokens, stops=stops)) == text[: min(places, default=None)]
