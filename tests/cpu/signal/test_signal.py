"""Fourier transforms, windows and mel filters."""

import numpy as np
import pytest

from tests.support import check_node, random


def pairs(values):
    return np.stack([values.real, values.imag], -1)


# Powers of two, mixed and odd radices, and primes that need the convolution.
@pytest.mark.parametrize("length", [1, 2, 7, 31, 37, 400, 512, 1155, 10007])
def test_transforms_of_any_length(length):
    x = random(2, length, 3, 2, dtype=np.float64)
    z = x[..., 0] + 1j * x[..., 1]
    options = {"opset": 17, "tolerance": 1e-13}
    check_node("DFT", [x], expected=[pairs(np.fft.fft(z, axis=1))], **options)
    check_node("DFT", [x], inverse=1, expected=[pairs(np.fft.ifft(z, axis=1))], **options)
    check_node("DFT", [x[..., :1]], onesided=1, expected=[pairs(np.fft.rfft(z.real, axis=1))], **options)


@pytest.mark.parametrize("length", [5, 18, 19, 64])
def test_a_given_length_cuts_or_pads(length):
    x = random(3, 10, 2, dtype=np.float64)
    z = x[..., 0] + 1j * x[..., 1]
    check_node("DFT", [x, length], expected=[pairs(np.fft.fft(z, length))])
    check_node("DFT", [x, length, -2], inverse=1, onesided=1, expected=[np.fft.irfft(z, length)[..., None]])


@pytest.mark.parametrize("shape", [(2, 4000, 1), (2, 4000)])
def test_frames_of_speech(shape):
    signal, window = random(*shape), np.hanning(400).astype(np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(signal.reshape(2, -1), 400, 1)[:, ::160]
    check_node("STFT", [signal, 160, window], expected=[pairs(np.fft.rfft(frames * window))])


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(op):
    for periodic in (0, 1):
        check_node(op, [400], periodic=periodic)


def test_mel_filters():
    check_node("MelWeightMatrix", [80, 400, 16000, np.float32(0), np.float32(8000)])
