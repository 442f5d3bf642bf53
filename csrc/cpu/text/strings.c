// StringConcat, StringSplit, StringNormalizer and RegexFullMatch.
#include "tensor/strings.h"

#include "base/checked.h"
#include "base/map.h"
#include "base/unicode.h"
#include "cpu/common/family.h"
#include "cpu/text/regex.h"
#include "tensor/walk.h"

typedef const tv_string *text;

// Making a string, in simple operations and apart from its bytes.
#define STRING_COST 16
// Matching a string of some words, in simple operations.
#define MATCH_COST 512

// A string with room for `length` bytes, for the caller to write.
static tv_string *reserve(tv_region *region, size_t length) {
  tv_string *string = tv_region_allocate(region, 1, sizeof(tv_string) + length + 1);
  if (string) {
    string->length = length;
  }
  return string;
}

typedef struct joining {
  tv_region *region;
  tv_pace pace;
  tv_status status;
} joining;

static void join_row(void *context, int64_t count, void *const *data, const int64_t *strides) {
  joining *job = context;
  for (int64_t index = 0; index < count && job->status == TV_OK; index++) {
    text head = ((const text *)data[1])[index * strides[1]];
    text tail = ((const text *)data[2])[index * strides[2]];
    const size_t length = tv_string_length(head) + tv_string_length(tail);
    if (tv_pace_stops(&job->pace, STRING_COST + (int64_t)length)) {
      return;
    }
    tv_string *joined = reserve(job->region, length);
    if (!joined) {
      job->status = tv_out_of_memory();
      return;
    }
    memcpy(joined->bytes, tv_string_bytes(head), tv_string_length(head));
    memcpy(joined->bytes + tv_string_length(head), tv_string_bytes(tail), tv_string_length(tail));
    ((text *)data[0])[index * strides[0]] = joined;
  }
}

static tv_status run_concat(const tv_call *call) {
  tv_walk walk;
  tv_walk_init(&walk, (const tv_tensor *[]){call->outputs[0], call->inputs[0], call->inputs[1]}, 3);
  joining job = {call->strings, {.team = call->team}, TV_OK};
  void *const data[] = {call->outputs[0]->data, call->inputs[0]->data, call->inputs[1]->data};
  TV_FOR_PIECES (first, length, walk.count, 1, &job.pace) {
    tv_walk_range(&walk, data, first, first + length, join_row, &job);
  }
  return job.status;
}

// Splits as Python's str.split does.
typedef struct splitter {
  const char *delimiter;
  size_t delimiter_length;  // 0 for runs of white space.
  int64_t splits_left;      // Negative if there is no limit.
  const char *cursor;       // NULL after the last piece.
  const char *end;
  tv_pace *pace;
} splitter;

static splitter start_splitting(const tv_node *node, text string, tv_pace *pace) {
  const tv_attribute *delimiter = tv_node_attribute(node, "delimiter");
  const tv_attribute *most = tv_node_attribute(node, "maxsplit");
  return (splitter){delimiter ? delimiter->text : "",
                    delimiter ? (size_t)delimiter->count : 0,
                    most ? tv_max(most->integer, -1) : -1,
                    tv_string_bytes(string),
                    tv_string_bytes(string) + tv_string_length(string),
                    pace};
}

static const char *skip_while(const splitter *s, const char *cursor, bool space) {
  for (const char *next = cursor; next < s->end && !tv_pace_stops(s->pace, 1) &&
                                  tv_unicode_is_space(tv_utf8_read(&next, s->end)) == space;) {
    cursor = next;
  }
  return cursor;
}

// NULL if there are no more, or the pace stops.
static const char *next_piece(splitter *s, size_t *out_length) {
  const bool by_space = s->delimiter_length == 0;
  const char *start = by_space && s->cursor ? skip_while(s, s->cursor, true) : s->cursor;
  if (!start || (by_space && start == s->end)) {
    return NULL;
  }
  const char *stop = NULL;
  if (s->splits_left-- != 0) {
    stop = by_space ? skip_while(s, start, false)
                    : memmem(start, (size_t)(s->end - start), s->delimiter, s->delimiter_length);
  }
  s->cursor = stop ? stop + s->delimiter_length : NULL;
  *out_length = (size_t)((stop ? stop : s->end) - start);
  return tv_pace_stops(s->pace, STRING_COST + (int64_t)*out_length) ? NULL : start;
}

static tv_status run_split(const tv_call *call) {
  const tv_tensor *input = call->inputs[0];
  const text *strings = (const text *)input->data;
  int64_t width = 0;
  size_t length = 0;
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; index < tv_tensor_count(input) && !tv_pace_stops(&pace, STRING_COST); index++) {
    int64_t count = 0;
    for (splitter s = start_splitting(call->node, strings[index], &pace); next_piece(&s, &length);) {
      count++;
    }
    width = tv_max(width, count);
    if (tv_call_output(call, 1)) {
      ((int64_t *)call->outputs[1]->data)[index] = count;
    }
  }
  TV_TRY(tv_team_outcome(call->team));
  if (!tv_call_output(call, 0)) {
    return TV_OK;
  }
  tv_tensor shape = *input;
  shape.dims[input->rank] = width;
  TV_TRY(tv_call_allocate(call, 0, input->rank + 1, shape.dims));
  text *pieces = (text *)call->outputs[0]->data;
  for (int64_t index = 0; index < tv_tensor_count(input) && !tv_pace_stops(&pace, STRING_COST + width);
       index++) {
    splitter s = start_splitting(call->node, strings[index], &pace);
    for (int64_t place = 0; place < width; place++, pieces++) {
      const char *piece = next_piece(&s, &length);
      *pieces = piece ? tv_string_create(call->strings, piece, length) : NULL;
      if (piece && !*pieces) {
        return tv_out_of_memory();
      }
    }
  }
  return TV_OK;
}

typedef int32_t (*case_change)(int32_t point);

// A NULL `change` copies the string.
static tv_status change_case(text string, case_change change, tv_region *region, tv_pace *pace,
                             text *out_string) {
  // No letter's other case takes more than twice its bytes.
  tv_string *changed = reserve(region, 2 * tv_string_length(string));
  if (!changed) {
    return tv_out_of_memory();
  }
  char *target = changed->bytes;
  const char *end = tv_string_bytes(string) + tv_string_length(string);
  for (const char *cursor = tv_string_bytes(string); cursor < end && !tv_pace_stops(pace, 1);) {
    const int32_t point = tv_utf8_read(&cursor, end);
    if (change && point > INT8_MAX && !tv_unicode_knows_case()) {
      return tv_fail(TV_UNSUPPORTED,
                     "changing the case of text beyond ASCII needs the locale C.UTF-8; install it");
    }
    target = tv_utf8_write(change ? change(point) : point, target);
  }
  changed->length = (size_t)(target - changed->bytes);
  *out_string = changed;
  return TV_OK;
}

typedef struct normalizer {
  tv_map stop_words;
  case_change folding;  // Before looking for a stop word.
  case_change change;
} normalizer;

static tv_status prepare_normalizer(tv_prepare *prepare) {
  normalizer *state = prepare->state;
  const tv_node *node = prepare->node;
  if (!tv_node_text_is(node, "case_change_action", "NONE")) {
    state->change =
        tv_node_text_is(node, "case_change_action", "LOWER") ? tv_unicode_lower : tv_unicode_upper;
  }
  const tv_attribute *words = tv_node_attribute(node, "stopwords");
  state->folding = words && !tv_node_int(node, "is_case_sensitive") ? tv_unicode_lower : NULL;
  for (int64_t index = 0; words && index < words->count; index++) {
    text word = NULL;
    TV_TRY(change_case(words->strings[index], state->folding, prepare->region, &(tv_pace){0}, &word));
    TV_TRY(tv_map_put(&state->stop_words, tv_string_bytes(word), tv_string_length(word), state));
  }
  return TV_OK;
}

static void release_normalizer(void *state) {
  tv_map_free(&((normalizer *)state)->stop_words);
}

static tv_status resize_normalizer(tv_resize *resize) {
  resize->scratch_bytes = (size_t)(tv_tensor_count(resize->inputs[0]) + 1) * sizeof(text);
  return TV_OK;
}

static tv_status run_normalizer(const tv_call *call) {
  const normalizer *state = call->state;
  const tv_tensor *input = call->inputs[0];
  text *kept = (text *)call->scratch;
  int64_t count = 0;
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; index < tv_tensor_count(input); index++) {
    text word = ((const text *)input->data)[index];
    if (tv_pace_stops(&pace, STRING_COST + (int64_t)tv_string_length(word))) {
      return tv_team_outcome(call->team);
    }
    text folded = word;
    TV_TRY(state->folding ? change_case(word, state->folding, call->strings, &pace, &folded) : TV_OK);
    if (!tv_map_get(&state->stop_words, tv_string_bytes(folded), tv_string_length(folded))) {
      TV_TRY(change_case(word, state->change, call->strings, &pace, &kept[count++]));
    }
  }
  if (count == 0) {
    kept[count++] = NULL;
  }
  const int64_t dims[] = {1, count};
  TV_TRY(tv_call_allocate(call, 0, input->rank, dims + 2 - input->rank));
  memcpy(call->outputs[0]->data, (const void *)kept, (size_t)count * sizeof(text));
  return TV_OK;
}

static tv_status prepare_match(tv_prepare *prepare) {
  const tv_attribute *pattern = tv_node_attribute(prepare->node, "pattern");
  return tv_regex_compile(pattern ? pattern->text : "", pattern ? (size_t)pattern->count : 0, prepare->region,
                          prepare->state);
}

static tv_status resize_match(tv_resize *resize) {
  resize->worker_scratch_bytes = tv_regex_scratch_bytes(resize->state);
  return TV_OK;
}

static void match_strings(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  tv_pace pace = {.team = call->team};
  for (int64_t index = begin; index < end && !tv_pace_stops(&pace, 1); index++) {
    text string = ((const text *)call->inputs[0]->data)[index];
    const char *start = tv_string_bytes(string);
    const char *stop = start + tv_string_length(string);
    ((uint8_t *)call->outputs[0]->data)[index] =
        tv_regex_match(call->state, start, start, stop, tv_call_worker_scratch(call, worker), &pace) == stop;
  }
}

static tv_status run_match(const tv_call *call) {
  tv_parallel_range(call->team, tv_tensor_count(call->inputs[0]), MATCH_COST, match_strings, (void *)call);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "StringConcat", .strided_inputs = TV_ALL_INPUTS, .run = run_concat},
    {.op = "StringSplit", .run = run_split},
    {.op = "StringNormalizer",
     .state_size = sizeof(normalizer),
     .prepare = prepare_normalizer,
     .resize = resize_normalizer,
     .run = run_normalizer,
     .release = release_normalizer},
    {.op = "RegexFullMatch",
     .state_size = sizeof(tv_regex),
     .prepare = prepare_match,
     .resize = resize_match,
     .run = run_match},
};

TV_DEFINE_KERNELS(strings, kernels);
