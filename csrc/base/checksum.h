#pragma once

#include <stddef.h>
#include <stdint.h>

// XXH64 with a seed of 0: for files, since any language has it and one core keeps up with memory.
uint64_t tv_checksum(const void *bytes, size_t length);
