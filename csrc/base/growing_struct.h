// Reads the public headers' structs that start with their `size`, from a caller that was compiled against an
// older or a newer header.
#pragma once

#include <stddef.h>

#include "base/status.h"

// Fields that the caller does not know become zero. Those that only the caller knows have to be zero.
TV_MUST_USE tv_status tv_struct_read(const void *given, void *out_struct, size_t size);
// The same for an item of an array, whose first item tells how far apart they lie.
TV_MUST_USE tv_status tv_struct_read_item(const void *list, size_t index, void *out_struct, size_t size);
