"""Realistic inputs: photographs, printed text, sentences and speech.

Noise would hide faults and invent others: on it, engines disagree where a trained network has no opinion.
"""

import functools
import json
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.models import cache, sources

IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406])
IMAGENET_DEVIATION = np.float32([0.229, 0.224, 0.225])
SPEECH_RATE = 16000
VOICE_RATE = 22050
VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")

SENTENCES = [
    "The ferry left the harbour an hour late because of the fog.",
    "A compiler turns source code into instructions that a processor can follow.",
    "She planted tomatoes, beans and sweet peppers along the southern wall.",
    "Interest rates rose again in March, and house prices began to fall.",
    "Whales can hold their breath for more than an hour while they hunt.",
    "Please send the signed contract back to our office before Friday.",
    "The orchestra rehearsed the second movement until well past midnight.",
    "After three days of rain the river had covered the lower meadow.",
    "Add the flour slowly, and stir until the sauce is smooth and thick.",
    "Nobody in the village could remember who had built the old stone bridge.",
    "The telescope found water vapour in the atmosphere of a distant planet.",
]
# The first sentence, as a speech synthesiser takes it.
PHONEMES = "ðə fˈɛɹi lˈɛft ðə hˈɑːɹbɚɹ ɐn ˈaʊɚ lˈeɪt bɪkˈʌz ʌvðə fˈɑːɡ."  # noqa: RUF001


def prose(first: int, sentences: int) -> str:
    return " ".join(SENTENCES[(first + index) % len(SENTENCES)] for index in range(sentences))


def photograph(index: int) -> Image.Image:
    """One of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image(("china.jpg", "flower.jpg")[index % 2]))


def planes(images: list, mean=0.5, deviation=0.5) -> np.ndarray:
    """Turns pictures into one normalised NCHW tensor."""
    pixels = np.stack([np.asarray(image, np.float32) / 255 for image in images])
    return np.ascontiguousarray(((pixels - mean) / deviation).transpose(0, 3, 1, 2), np.float32)


def crop(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """A square of at least half the shorter side."""
    side = int(min(image.size) * random.uniform(0.5, 1))
    left, top = random.integers(image.width - side + 1), random.integers(image.height - side + 1)
    return image.crop((left, top, left + side, top + side))


def photographs(batch: int, height: int = 224, width: int = 224) -> np.ndarray:
    """A batch of different crops, normalised as for ImageNet."""
    random = np.random.default_rng(0)
    crops = [crop(photograph(index), random).resize((width, height)) for index in range(batch)]
    return planes(crops, IMAGENET_MEAN, IMAGENET_DEVIATION)


def poster(height: int, width: int) -> np.ndarray:
    """A photograph with lines of text printed over it."""
    image = photograph(0).resize((width, height))
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(size=22)
    for line, top in enumerate(range(16, height - 40, 64)):
        text = prose(line, 1)
        draw.rectangle(draw.textbbox((20, top), text, font), fill="white")
        draw.text((20, top), text, fill="black", font=font)
    return planes([image])


def text_lines(batch: int, height: int, width: int) -> np.ndarray:
    """Single lines of print, as a text detector would cut them out."""
    images = [Image.new("RGB", (width, height), "ivory") for _ in range(batch)]
    font = ImageFont.load_default(size=height * 2 // 3)
    for line, image in enumerate(images):
        ImageDraw.Draw(image).text((4, height // 8), prose(line, 1), fill="black", font=font)
    return planes(images)


def tokenized(repository: str, texts: list[str], length: int) -> np.ndarray:
    """The first `length` tokens of each text, by a model's own tokenizer."""
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(str(sources.hub_file(repository, "tokenizer.json")))
    tokenizer.padding = None
    tokenizer.truncation = Truncation(max_length=length)
    encode = tokenizer.compile().encode
    return np.array([encode(text).ids for text in texts], np.int64)


def tokens(repository: str, batch: int, length: int) -> np.ndarray:
    """Rows of exactly `length` tokens of different prose."""
    enough = length // 8 + 1  # Every sentence has more than eight tokens.
    return tokenized(repository, [prose(row, enough) for row in range(batch)], length)


def voice_feed(phonemes: str = PHONEMES, voice: tuple[str, str] = VOICE) -> dict:
    """The input of a piper voice, with its noise set to zero so that runs repeat."""
    repository, name = voice
    table = json.loads(sources.hub_file(repository, name + ".json").read_text("utf-8"))["phoneme_id_map"]
    ids = [table[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
    return {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32([0, 1, 0])}


def speaker(voice: tuple[str, str] = VOICE) -> Callable[[str], np.ndarray]:
    """A function from phonemes to a wave at `SPEECH_RATE`."""
    import onnxruntime

    session = onnxruntime.InferenceSession(sources.hub_file(*voice))

    def speak(phonemes: str) -> np.ndarray:
        wave = session.run(None, voice_feed(phonemes, voice))[0].ravel()
        length = len(wave) * SPEECH_RATE // VOICE_RATE
        return np.fft.irfft(np.fft.rfft(wave), length).astype(np.float32) * (length / len(wave))

    return speak


@functools.cache
def speech() -> np.ndarray:
    """A spoken sentence, synthesised once."""
    path = cache.folder("samples") / "speech.npy"
    return np.load(cache.ensure(path, lambda target: np.save(target, speaker()(PHONEMES))))


def mel_filters(bands: int, window: int) -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mels), then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SPEECH_RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(window, 1 / SPEECH_RATE)
    corners = [edges[band : band + 3] for band in range(bands)]
    return np.stack([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def spectrogram(clip: np.ndarray | None = None) -> np.ndarray:
    """Whisper's log-mel features of thirty seconds: a clip and then silence, or else `speech`, repeated."""
    window, hop, bands, frames = 400, 160, 80, 3000
    wave = speech() if clip is None else np.pad(clip, (0, frames * hop))
    wave = np.pad(np.resize(wave, frames * hop), window // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(wave, window)[::hop][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(window + 1)[:-1])) ** 2
    level = np.log10(np.maximum(mel_filters(bands, window) @ power.T, 1e-10))
    return ((np.maximum(level, level.max() - 8) + 4) / 4).astype(np.float32)[None]
