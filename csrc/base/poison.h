// AddressSanitizer knows only the heap's blocks. Code that divides or recycles a block tells it here which
// bytes are off limits. In other builds none of this leaves any code.
#pragma once

#include <stddef.h>

#if defined(__SANITIZE_ADDRESS__)
#define TV_POISONS 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define TV_POISONS 1
#endif
#endif

#ifdef TV_POISONS
#include <sanitizer/asan_interface.h>
#define tv_poison(start, size) __asan_poison_memory_region(start, size)
#define tv_unpoison(start, size) __asan_unpoison_memory_region(start, size)
#else
#define TV_POISONS 0
#define tv_poison(start, size) ((void)(start), (void)(size))
#define tv_unpoison(start, size) ((void)(start), (void)(size))
#endif
