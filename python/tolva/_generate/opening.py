"""How a reply begins: what the decoder reads first, as transformers' `generate` would have it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tolva._base.arrays import Array
from tolva._base.errors import InputError
from tolva._base.text import listing
from tolva._generate.settings import Settings

# Fine-tuned models for speech often save their language by its name, and know its token by its code.
_LANGUAGE_CODES = """
    afrikaans=af albanian=sq amharic=am arabic=ar armenian=hy assamese=as azerbaijani=az bashkir=ba
    basque=eu belarusian=be bengali=bn bosnian=bs breton=br bulgarian=bg cantonese=yue catalan=ca chinese=zh
    croatian=hr czech=cs danish=da dutch=nl english=en estonian=et faroese=fo finnish=fi french=fr
    galician=gl georgian=ka german=de greek=el gujarati=gu haitian_creole=ht hausa=ha hawaiian=haw hebrew=he
    hindi=hi hungarian=hu icelandic=is indonesian=id italian=it japanese=ja javanese=jw kannada=kn kazakh=kk
    khmer=km korean=ko lao=lo latin=la latvian=lv lingala=ln lithuanian=lt luxembourgish=lb macedonian=mk
    malagasy=mg malay=ms malayalam=ml maltese=mt maori=mi marathi=mr mongolian=mn myanmar=my nepali=ne
    norwegian=no nynorsk=nn occitan=oc pashto=ps persian=fa polish=pl portuguese=pt punjabi=pa romanian=ro
    russian=ru sanskrit=sa serbian=sr shona=sn sindhi=sd sinhala=si slovak=sk slovenian=sl somali=so
    spanish=es sundanese=su swahili=sw swedish=sv tagalog=tl tajik=tg tamil=ta tatar=tt telugu=te thai=th
    tibetan=bo turkish=tr turkmen=tk ukrainian=uk urdu=ur uzbek=uz vietnamese=vi welsh=cy yiddish=yi
    yoruba=yo
"""


@dataclass(frozen=True)
class Opening:
    tokens: list[int]
    inputs: Mapping[str, Array]  # Fed in each run, with a batch of one.
    suppress: tuple[int, ...]  # Tokens that are never chosen.
    suppress_first: tuple[int, ...]  # Tokens that do not begin a reply.


def _ids_by_name(generation: Settings, key: str) -> dict[str, int]:
    section = generation.section(key)
    return {name: section.count(name, least=0) for name in section.values}


def _is_forced(pairs: Any) -> bool:
    return isinstance(pairs, list) and all(
        isinstance(pair, list) and len(pair) == 2 and pair[0] == place and type(pair[1]) in (int, type(None))
        for place, pair in enumerate(pairs, 1)
    )


def suppressed(generation: Settings) -> tuple[int, ...]:
    """A bad word of one token is a token to suppress, which is how Marian's models keep from padding."""
    words = generation.get("bad_words_ids", [], lambda value: isinstance(value, list), "a list")
    if not all(isinstance(word, list) and len(word) == 1 and type(word[0]) is int for word in words):
        raise generation.unsupported("bad_words_ids", " for words of several tokens")
    banned = {word[0] for word in words} - set(generation.tokens("eos_token_id"))
    return (*generation.tokens("suppress_tokens"), *sorted(banned))


def decoder_start(
    generation: Settings, prompt: list[int], likeliest: Callable[[list[int], list[int]], int]
) -> list[int]:
    """The tokens that an encoder-decoder's decoder begins with: the usual ones, unless the prompt has a start
    of its own, and then the prompt.

    A model for speech in many languages is told which it hears. If the settings leave that open,
    `likeliest(tokens, candidates)` asks the model.
    """
    start = list((generation.tokens("decoder_start_token_id") or generation.tokens("bos_token_id"))[:1])
    if prompt and start in ([], prompt[:1]):
        return prompt
    if not start:
        raise InputError(
            "the model's settings have no 'decoder_start_token_id'; copy its generation_config.json into the "
            "folder, or give the decoder's first tokens as the prompt"
        )
    languages, tasks = _ids_by_name(generation, "lang_to_id"), _ids_by_name(generation, "task_to_id")
    language, task = generation.text("language", None), generation.text("task", None)
    forced = generation.get("forced_decoder_ids", [], _is_forced, "pairs of a place, from 1 on, and a token")
    rest = [] if language or task else [token for _, token in forced]
    if language:
        codes = dict(pair.split("=") for pair in _LANGUAGE_CODES.split())
        spelled = language.lower().strip("<|>").replace(" ", "_")
        known = languages.get(f"<|{codes.get(spelled, spelled)}|>")
        if known is None:
            raise generation.invalid("language", f"it must be a code such as {listing(list(languages), 3)}")
        rest = [known]
    elif languages and rest[:1] in ([], [None]):
        rest[:1] = [likeliest(start, list(languages.values()))]
    if task and task not in tasks:
        raise generation.invalid("task", f"the model has {listing(list(tasks))}")
    if (language or task) and (task or "transcribe") in tasks:
        rest.append(tasks[task or "transcribe"])
    rest += [token for token in generation.tokens("no_timestamps_token_id") if token not in rest]
    rest = rest or list(generation.tokens("forced_bos_token_id"))
    return start + [token for token in rest if token is not None] + prompt
