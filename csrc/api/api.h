// The C API: include/tolva/tolva.h, on top of runtime/. The Python binding stands on these functions too.
//
// Read tolva.h first, and then run.c, which shows the way of one call. There is a file for each section of
// tolva.h. This folder checks arguments, matches names, and gives the engine a stack that is large enough;
// the engine's errors and allocators are handed out as they are. binding.h has the little that only a
// language binding needs.
#pragma once

#include <string.h>

#include "base/call_stack.h"
#include "base/growing_struct.h"
#include "graph/graph.h"
#include "include/tolva/tolva.h"

// These return an error from the function that they stand in.
#define TV_REQUIRE(pointer) TV_TRY((pointer) ? TV_OK : tv_api_null(#pointer))
#define TV_REQUIRE_LIST(pointer, count) TV_TRY((pointer) || (count) == 0 ? TV_OK : tv_api_null(#pointer))
// For an `out_` argument, which it also clears.
#define TV_REQUIRE_OUT(pointer) \
  do {                          \
    TV_REQUIRE(pointer);        \
    *(pointer) = NULL;          \
  } while (0)

TV_NEVER_OK tv_status tv_api_null(const char *argument);
// Refuses a list of names that has a NULL in it.
TV_MUST_USE tv_status tv_api_check_names(const char *argument, const char *const *names, size_t count);

// As tv_struct_read, but NULL stands for all defaults. Every run comes this way, so the usual cases are
// inline.
TV_MUST_USE static inline tv_status tv_api_read_options(const void *given, void *out_options, size_t size) {
  if (!given) {
    memset(out_options, 0, size);
  } else if (*(const size_t *)given == size) {
    memcpy(out_options, given, size);
  } else {
    return tv_struct_read(given, out_options, size);
  }
  return TV_OK;
}

// For messages. Zero-initialise it, add each name, and take a phrase, which shows the first few.
typedef struct tv_name_list {
  size_t count;
  size_t shown_count;
  tv_phrase shown;
} tv_name_list;

void tv_name_list_add(tv_name_list *list, const char *name);
tv_phrase tv_name_list_items(const tv_name_list *list);                     // "'a', 'b' and 7 more"
tv_phrase tv_name_list_phrase(const tv_name_list *list, const char *noun);  // "2 inputs ('a', 'b')"
tv_phrase tv_ports_phrase(const tolva_port *ports, size_t count, const char *noun);

// A tensor that has `storage` owns it alone, unless it holds strings, which never change.
struct tolva_array {
  tv_tensor value;
};

// Takes over the value, also on failure.
TV_MUST_USE tv_status tv_api_array(tv_tensor *value, tolva_array **out_array);

static inline bool tv_api_has_numbers(const tv_tensor *value) {
  return value->kind == TV_TENSOR && value->dtype != TV_STRING;
}

struct tolva_runtime {
  struct tv_context *context;
  size_t device_count;
  const char **missing;  // For each device that was listed.
  tv_region region;
};
