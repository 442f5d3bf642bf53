// This folder has the operators of signal processing: Fourier transforms, windows and mel filters. Start with
// signal.c. The transform itself is fft.h.
#pragma once

// clang-format off
#define TV_SIGNAL_FAMILIES(X) \
  X(signal)
// clang-format on
