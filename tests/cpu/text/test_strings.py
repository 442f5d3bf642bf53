"""The operators on text."""

import itertools

import numpy as np
import pytest

import tolva
from tests.support import check_node, run_node


def texts(*items):
    return np.array(items, object)


SHORT_TEXTS = texts(
    *("".join(letters) for n in range(5) for letters in itertools.product("abÉ1 \n", repeat=n))
)


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            "a*b+",
            "(a|b|)*1?",
            "(?:ab|a){2,3}",
            "a{0}b{2,}",
            "(a*)*",
            ".{0,2}?b",
            "(?s).*",
            "[^a\\d]+",
            "[]a-b]*",
        ),
        *(
            "(?i)A[é]B?",
            "(?i:A)B|b",
            "\\w+\\b.*",
            "(?m)a$\\n^b",
            "[[:alpha:]\\S]{3}",
            "\\x61\\x{c9}\\061",
            "",
        ),
        *("\\Qa \\E+", "(?P<name>a)|b|1 ", "a{,2}", "[\\D][[:^space:]]", "^a\\B.\\z"),
    ],
)
def test_patterns_match_as_in_re2(pattern):
    check_node("RegexFullMatch", [SHORT_TEXTS], pattern=pattern)


def test_no_pattern_takes_exponential_time():
    assert run_node("RegexFullMatch", [texts("a" * 5000)], pattern="(a|aa)+(a*)*b")[0].tolist() == [False]


@pytest.mark.parametrize(
    "pattern",
    [
        "(",
        "a)",
        "[a",
        "[b-a]",
        "*",
        "a**",
        "a{3,2}",
        "\\",
        "\\1",
        "(?=a)",
        "\\pL",
        "(a{999}){999}",
        "(" * 999,
    ],
)
def test_a_bad_pattern_is_quoted(pattern):
    with pytest.raises(tolva.Error, match=r"RegexFullMatch.*pattern '"):
        run_node("RegexFullMatch", [texts("a")], pattern=pattern)


@pytest.mark.parametrize(("delimiter", "most"), list(itertools.product([None, "a", "É "], [None, 0, 1])))
def test_splitting_is_as_in_python(delimiter, most):
    pieces = [text.split(delimiter, -1 if most is None else most) for text in SHORT_TEXTS]
    width = max(map(len, pieces))
    expected = [texts(*(row + [""] * (width - len(row)) for row in pieces)), [len(row) for row in pieces]]
    check_node("StringSplit", [SHORT_TEXTS], outputs=2, delimiter=delimiter, maxsplit=most, expected=expected)


def test_joining_broadcasts():
    heads, tails = texts(["a"], [""]), texts("é", "", "c")
    check_node("StringConcat", [heads, tails], expected=[heads + tails])


def test_case_changes_beyond_ascii():
    words = texts(["Über", "Понедельник", "été"])
    options = {"case_change_action": "UPPER", "stopwords": ["üBER"]}
    check_node("StringNormalizer", [words], expected=[texts(["ПОНЕДЕЛЬНИК", "ÉTÉ"])], **options)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_with_skips(mode):
    tokens = np.random.default_rng(0).integers(0, 4, (5, 40))
    pool = {
        "pool_int64s": [0, 3, 0, 1, 2, 2, 0, 1, 2],
        "ngram_counts": [0, 2, 6],
        "ngram_indexes": [4, 0, 1, 3, 2],
    }
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    check_node("TfIdfVectorizer", [tokens], mode=mode, weights=[1.0, 2.0, 3.0, 4.0, 5.0], **pool, **lengths)


@pytest.mark.parametrize(
    "rule", [{"tokenexp": "[a-z]+|1"}, {"separators": [" ", "b1"]}, {"separators": [""]}]
)
@pytest.mark.parametrize("mark", [0, 1])
def test_tokens(rule, mark):
    options = {"domain": "com.microsoft", "opset": 1, "pad_value": "#", "mincharnum": 1}
    check_node("Tokenizer", [SHORT_TEXTS], mark=mark, **rule, **options)
