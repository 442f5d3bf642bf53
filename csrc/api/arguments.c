// Checks arguments, and words what is wrong with them.
#include "api/api.h"

// The characters leave room in a phrase for the words around the names.
enum { MOST_NAMES_SHOWN = 8, MOST_CHARACTERS_SHOWN = 180 };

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
  const bool is_first = list->count == 0;
  const bool fits = list->shown_count == list->count && list->count < MOST_NAMES_SHOWN &&
                    strlen(list->shown.text) + strlen(name) <= MOST_CHARACTERS_SHOWN;
  if (is_first || fits) {
    list->shown =
        tv_phrase_format("%s%s'%.*s'", list->shown.text, is_first ? "" : ", ", MOST_CHARACTERS_SHOWN, name);
    list->shown_count++;
  }
  list->count++;
}

tv_phrase tv_name_list_items(const tv_name_list *list) {
  if (list->count == 0) {
    return tv_phrase_format("none");
  }
  const size_t hidden = list->count - list->shown_count;
  return hidden > 0 ? tv_phrase_format("%s and %zu more", list->shown.text, hidden) : list->shown;
}

tv_phrase tv_name_list_phrase(const tv_name_list *list, const char *noun) {
  if (list->count == 0) {
    return tv_phrase_format("no %ss", noun);
  }
  return tv_phrase_format("%zu %s%s (%s)", list->count, noun, list->count == 1 ? "" : "s",
                          tv_name_list_items(list).text);
}

tv_phrase tv_ports_phrase(const tolva_port *ports, size_t count, const char *noun) {
  tv_name_list names = {0};
  for (size_t index = 0; index < count; index++) {
    tv_name_list_add(&names, ports[index].name);
  }
  return tv_name_list_phrase(&names, noun);
}
