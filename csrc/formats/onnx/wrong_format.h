// Recognises the files that people take for ONNX models.
#pragma once

#include "formats/io/wire.h"

// What the file is and what to do about it, to follow "the file is"; or NULL if it is nothing familiar.
const char *tv_mistaken_file(tv_bytes bytes);
