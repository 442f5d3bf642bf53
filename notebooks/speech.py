"""A synthesised voice, and the features that Whisper takes, for the notebook on text generation."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import tolva
from tolva import ops

RATE = 16000
VOICE, VOICE_RATE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), 22050


def speak(phonemes):
    """A wave at `RATE`. The voice's noise is set to zero, so that it is the same each time."""
    repository, name = VOICE
    table = json.loads(Path(hf_hub_download(repository, f"{name}.json")).read_bytes())["phoneme_id_map"]
    ids = [table[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
    wave = tolva.Model(hf_hub_download(repository, name))([ids], [len(ids)], [0, 1, 0]).ravel()
    length = len(wave) * RATE // VOICE_RATE
    return np.fft.irfft(np.fft.rfft(wave), length).astype(np.float32) * (length / len(wave))


def mel_filters(bands, window):
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz and then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    hertz = np.fft.rfftfreq(window, 1 / RATE)
    return np.float32([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def log_mel(bands=80, window=400, hop=160):
    """A model from thirty seconds of sound to Whisper's `input_features`."""
    wave = ops.Data("wave", [30 * RATE], "float32")
    padded = ops.Pad(wave, [window // 2, window // 2 - hop], mode="reflect")
    spectrum = ops.STFT(padded[None, :, None], hop, np.float32(np.hanning(window + 1)[:-1]))
    power = ops.Transpose(ops.ReduceSumSquare(spectrum, [-1], keepdims=0), perm=[0, 2, 1])
    level = ops.Log(ops.Max(mel_filters(bands, window) @ power, 1e-10)) / np.log(10)
    features = (ops.Max(level, ops.ReduceMax(level) - 8) + 4) / 4
    return tolva.Model(tolva.Graph("log_mel", [wave], {"input_features": features}))
