// This folder has LSTM, GRU and RNN. Start with recurrent.c, which does the matrix products and walks the
// sequences. recurrent_cell.h is the step between the products.
#pragma once

// clang-format off
#define TV_RECURRENT_FAMILIES(X) \
  X(recurrent)
// clang-format on
