// Checks arguments, and words what is wrong with them.
#include "api/api.h"

enum { MOST_NAMES_SHOWN = 8 };

tv_status tv_api_null(const char *argument) {
  return tv_fail(TV_INPUT_ERROR, "'%s' is NULL", argument);
}

tv_status tv_api_check_names(const char *argument, const char *const *names, size_t count) {
  for (size_t index = 0; index < count; index++) {
    if (!names || !names[index]) {
      return tv_api_null(names ? tv_phrase_format("%s[%zu]", argument, index).text : argument);
    }
  }
  return TV_OK;
}

void tv_name_list_add(tv_name_list *list, const char *name) {
  if (list->count++ < MOST_NAMES_SHOWN) {
    list->shown = tv_phrase_format("%s%s'%s'", list->shown.text, list->count > 1 ? ", " : "", name);
  }
}

tv_phrase tv_name_list_phrase(const tv_name_list *list, const char *noun) {
  if (list->count == 0) {
    return tv_phrase_format("no %ss", noun);
  }
  const tv_phrase more = list->count > MOST_NAMES_SHOWN
                             ? tv_phrase_format(" and %zu more", list->count - MOST_NAMES_SHOWN)
                             : (tv_phrase){""};
  return tv_phrase_format("%zu %s%s (%s%s)", list->count, noun, list->count == 1 ? "" : "s", list->shown.text,
                          more.text);
}
