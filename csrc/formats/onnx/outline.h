// The outline of a model's file: its bytes at their own offsets, but for the elements of large tensors.
//
// The importer parses the outline in place of a mapping of the file, which would end the process if the file
// were cut meanwhile. What is left out takes neither time nor memory.
#pragma once

#include "formats/io/file.h"

// `out_outline` is as large as the file. It holds the file's first page, and the ModelProto that lies from
// `begin` up to `end`. Where that is damaged it holds enough for the importer to say so.
TV_MUST_USE tv_status tv_outline_read(const tv_file *file, size_t begin, size_t end, tv_blob **out_outline);
