#include "cpu/attention/attend_copies.h"

#include <string.h>

#include "base/memory.h"
#include "cpu/attention/attend_tasks.h"
#include "cpu/matmul/batched.h"
#include "cpu/micro/micro.h"
#include "cpu/simd/compiler.h"

enum {
  MIN_COPYING_PANELS = 6,     // fewer would not repay a copy of floats
  MAX_FLOAT_BYTES = 4 << 20,  // for each thread
  MAX_CODE_BYTES = 32 << 20,
  ROWS_AHEAD = 8,  // are prefetched
  LINE_FLOATS = TV_ALIGNMENT / sizeof(float),
};

// What a copy is made from.
typedef struct copy_source {
  const void *keys;
  const void *values;
  int64_t first_key;
  int64_t key_count;
  const void *queries;  // only if there are tokens, whose queries decide on the form of the codes
  tv_attention_keys tokens;
} copy_source;

struct tv_head_copy {
  copy_source source;
  const tv_attention_products *products;
  _Alignas(TV_ALIGNMENT) float rows[];
};

// Where the parts of a rounded copy start, in words. The keys' codes come first.
typedef struct code_layout {
  int64_t values;
  int64_t key_scales;
  int64_t value_scales;
  int64_t end;
} code_layout;

static code_layout lay_out_codes(const tv_attention_integers *integers, int64_t keys, int64_t depth,
                                 int64_t value_depth) {
  const int64_t rows = tv_round_up(keys, LINE_FLOATS);
  code_layout layout = {.values = rows * tv_round_up(tv_divide_up(depth, 2), LINE_FLOATS)};
  layout.key_scales = layout.values + rows / integers->keys_in_word * tv_round_up(value_depth, LINE_FLOATS);
  layout.value_scales = layout.key_scales + rows;
  layout.end = layout.value_scales + rows;
  return layout;
}

static int64_t code_bytes(const tv_attention *attention, const tv_attention_integers *integers) {
  return lay_out_codes(integers, tv_size_from_end(attention->value, 2), tv_size_from_end(attention->query, 1),
                       tv_size_from_end(attention->output, 1))
             .end *
         (int64_t)sizeof(uint32_t);
}

// Its vectors are those of the table in use.
static const tv_attention_integers *fastest_integers(void) {
#if defined(__x86_64__)
  extern const tv_attention_integers tv_attention_integers_vnni_avx512, tv_attention_integers_avx512,
      tv_attention_integers_vnni_avx2, tv_attention_integers_avx2;
  static const tv_attention_integers *const all[] = {
      &tv_attention_integers_vnni_avx512, &tv_attention_integers_avx512, &tv_attention_integers_vnni_avx2,
      &tv_attention_integers_avx2};
  for (size_t index = 0; index < TV_COUNT_OF(all); index++) {
    if (tv_cpu_has(all[index]->features)) {
      return all[index];
    }
  }
#endif
  return NULL;
}

bool tv_attention_has_integers(void) {
  return fastest_integers() != NULL;
}

const char *tv_attention_integers_obstacle(const tv_attention *attention) {
  const int64_t depth = tv_size_from_end(attention->query, 1);
  if (depth == 0 || depth > TV_ATTENTION_MAX_CODED_DEPTH) {
    return "not int8: sums of integers do not suit the depth of its heads";
  }
  return code_bytes(attention, fastest_integers()) > MAX_CODE_BYTES
             ? "not int8: a rounded copy of so many keys would take too much memory"
             : NULL;
}

const tv_attention_integers *tv_attention_choose_integers(const tv_attention *attention) {
  return attention->may_round && tv_attention_integers_obstacle(attention) == NULL ? fastest_integers()
                                                                                   : NULL;
}

static bool has_gaps(const tv_tensor *tensor) {
  return tv_stride_from_end(tensor, 2) > tv_size_from_end(tensor, 1);
}

size_t tv_head_copy_bytes(const tv_attention *attention, const tv_gemm_kernel *kernel,
                          const tv_attention_integers *integers) {
  if (integers != NULL) {
    return sizeof(tv_head_copy) + (size_t)code_bytes(attention, integers);
  }
  const int64_t strides = tv_spread_stride(tv_size_from_end(attention->query, 1)) +
                          tv_spread_stride(tv_size_from_end(attention->output, 1));
  const size_t bytes =
      sizeof(tv_head_copy) + (size_t)(tv_size_from_end(attention->value, 2) * strides) * sizeof(float);
  const bool pays =
      !tv_attention_has_narrow_cache(attention) && (has_gaps(attention->key) || has_gaps(attention->value)) &&
      tv_size_from_end(attention->output, 2) >= (int64_t)MIN_COPYING_PANELS * kernel->small_width;
  return pays && bytes <= MAX_FLOAT_BYTES ? bytes : 0;
}

void tv_head_copy_clear(tv_head_copy *copy) {
  *copy = (tv_head_copy){.source.key_count = -1};
}

static void copy_rows(tv_attention_rows source, int64_t count, int64_t floats, float *target) {
  for (int64_t row = 0; row < count; row++) {
    for (int64_t line = 0; line < floats; line += LINE_FLOATS) {
      tv_prefetch((uintptr_t)source.data + (uintptr_t)((row + ROWS_AHEAD) * source.stride) +
                  (uintptr_t)line * sizeof(float));
    }
    memcpy(target + row * tv_spread_stride(floats), tv_attention_row(source, row),
           (size_t)floats * sizeof(float));
  }
}

static void use_floats(tv_head_copy *copy, bool is_new, tv_attention_head *head) {
  float *values = copy->rows + head->key_count * tv_spread_stride(head->depth);
  if (is_new) {
    copy_rows(head->keys, head->key_count, head->depth, copy->rows);
    copy_rows(head->values, head->key_count, head->value_depth, values);
  }
  head->keys.data = copy->rows;
  head->values.data = values;
  head->keys.stride = tv_spread_stride(head->depth) * (int64_t)sizeof(float);
  head->values.stride = tv_spread_stride(head->value_depth) * (int64_t)sizeof(float);
}

static void use_codes(tv_head_copy *copy, bool is_new, const tv_attention_integers *integers,
                      tv_attention_head *head) {
  const code_layout layout =
      lay_out_codes(integers, head->key_count - head->first_key, head->depth, head->value_depth);
  head->key_codes = (tv_attention_codes){(uint32_t *)copy->rows, copy->rows + layout.key_scales};
  head->value_codes =
      (tv_attention_codes){(uint32_t *)copy->rows + layout.values, copy->rows + layout.value_scales};
  if (is_new) {
    copy->products = integers->round_head(head, copy->source.tokens);
  }
  head->integers = copy->products;
}

void tv_head_copy_use(tv_head_copy *copy, const tv_attention *attention,
                      const tv_attention_integers *integers, tv_attention_head *head) {
  copy_source source = {head->keys.data, head->values.data, head->first_key, head->key_count, NULL, {0, 0}};
  if (integers != NULL && integers->keys_in_word == 4 &&
      head->query_count == tv_size_from_end(attention->value, 2)) {
    source.tokens = tv_micro_get()->attention->find_tokens(head);
    source.queries = source.tokens.first < source.tokens.end ? head->queries.data : NULL;
  }
  const bool is_new = memcmp(&source, &copy->source, sizeof source) != 0;
  copy->source = source;
  if (integers != NULL) {
    use_codes(copy, is_new, integers, head);
  } else {
    use_floats(copy, is_new, head);
  }
}
