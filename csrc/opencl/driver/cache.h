// Built programs and tunings on disk. Nothing here can fail: an entry that is missing, damaged or cannot be
// written only costs the time to make it again.
//
// The folder is "opencl" in $TOLVA_CACHE_DIR, or else in $XDG_CACHE_HOME/tolva or ~/.cache/tolva. An entry's
// name is its key in hexadecimal; it holds a checksum of the key and the contents, and then the contents.
#pragma once

#include <stddef.h>
#include <stdint.h>

// The caller frees the result with tv_free. NULL if there is no sound entry.
void *tv_cl_cache_read(uint64_t key, size_t *out_size);
void tv_cl_cache_write(uint64_t key, const void *bytes, size_t size);
