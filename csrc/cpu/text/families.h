// This folder has the operators on strings. Start with strings.c. Tokenizer and RegexFullMatch use the
// regular expressions of regex.h.
#pragma once

// clang-format off
#define TV_TEXT_FAMILIES(X) \
  X(ngrams) \
  X(strings) \
  X(tokenizer)
// clang-format on
