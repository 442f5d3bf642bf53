// Which of a generator's shortcuts leave a graph's logits as they are for one sequence, read in one run.
#pragma once

#include "generate/reader.h"

typedef struct tv_liberties {
  bool pads;       // A sequence may share a run with longer ones.
  bool splits;     // A prompt may be read in parts, since no token's keys depend on what follows it.
  bool is_causal;  // By the attributes of all its attention. Otherwise `splits` relies on the masks.
} tv_liberties;

// For a reader that has a past. Only one of pages can pad.
TV_MUST_USE tv_status tv_find_liberties(const tv_reader *reader, tv_liberties *out_liberties);
