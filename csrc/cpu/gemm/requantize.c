#include "cpu/gemm/requantize.h"

#include <string.h>

#include "base/memory.h"
#include "cpu/simd/compiler.h"

static int32_t b_zero_point(const tv_gemm_quantization *q, int64_t column) {
  const uint8_t stored = q->b_zero_points != NULL ? q->b_zero_points[column * q->b_zero_point_stride] : 0;
  return (q->b_is_unsigned ? stored : stored ^ 0x80) - 0x80;
}

static bool is_asymmetric(const tv_gemm_quantization *q, tv_span columns) {
  if (b_zero_point(q, columns.first) != 0) {
    return true;
  }
  return q->b_zero_points != NULL && q->b_zero_point_stride != 0 &&
         memcmp(q->b_zero_points + columns.first, q->b_zero_points + columns.first + 1,
                (size_t)tv_span_length(columns) - 1) != 0;
}

static bool is_hard_swish(const tv_epilogue *epilogue) {
  return epilogue->activation.kind == TV_ACTIVATION_HARD_SWISH && epilogue->scale == 1 &&
         epilogue->shift == 0;
}

// A clamp costs nothing once it is part of the saturation.
static void settle_bytes(tv_requantizer *r) {
  const tv_gemm *gemm = r->gemm;
  const tv_gemm_quantization *q = gemm->quantization;
  const tv_byte_range whole = tv_quantized_range(gemm->c.dtype, q->c_zero_point);
  const float residual_scale = q->residual_scale / q->c_scale;
  float low = 0;
  float high = 0;
  const bool clamps = r->epilogue != NULL && tv_epilogue_as_clamp(r->epilogue, &low, &high);
  const bool gates =
      r->epilogue != NULL && is_hard_swish(r->epilogue) && gemm->residual.data == NULL && q->offsets == NULL;
  r->straight_to_bytes = (r->epilogue == NULL || clamps || gates) &&
                         (gemm->residual.data == NULL || gemm->residual.dtype != TV_FLOAT32);
  r->rescale.range = whole;
  r->rescale.sum_low = q->sum_low;
  r->rescale.sum_high = q->sum_high;
  r->rescale.sum_scale = q->sum_scale / q->c_scale;
  r->rescale.residual_scale = residual_scale;
  r->rescale.residual_shift = -q->residual_zero_point * residual_scale;
  if (r->straight_to_bytes && clamps) {
    r->rescale.range.high = fminf(fmaxf(high / q->c_scale, whole.low), whole.high);
    r->rescale.range.low = fminf(fmaxf(low / q->c_scale, whole.low), r->rescale.range.high);
  } else if (gates) {
    r->rescale.gates = true;
    r->rescale.alpha = r->epilogue->activation.alpha * q->c_scale;
    r->rescale.beta = r->epilogue->activation.beta;
  }
}

// What the sum with its offsets is rounded to multiples of, or 1 if it stays a float.
static float last_unit(const tv_requantizer *r) {
  const tv_gemm_quantization *q = r->gemm->quantization;
  const float byte_unit = r->gemm->residual.data != NULL ? q->sum_scale : q->c_scale;
  return r->straight_to_bytes ? byte_unit : 1;
}

// They are small, but have long left the cache.
static void prefetch_terms(const tv_gemm *gemm, int64_t column) {
  const tv_gemm_quantization *q = gemm->quantization;
  const void *vectors[] = {gemm->bias, q->shifts, q->offsets, q->b_scale_stride != 0 ? q->b_scales : NULL};
  for (size_t index = 0; index < TV_COUNT_OF(vectors); index++) {
    for (size_t byte = 0; vectors[index] != NULL && byte < TV_SUM_COLUMNS * sizeof(float);
         byte += TV_ALIGNMENT) {
      tv_prefetch((uintptr_t)vectors[index] + (size_t)column * sizeof(float) + byte);
    }
  }
}

void tv_requantizer_start(tv_requantizer *requantizer, const tv_gemm *gemm, tv_span columns) {
  const tv_gemm_quantization *q = gemm->quantization;
  prefetch_terms(gemm, columns.first);
  // The terms are left as they are: clearing them would take as long as a small product.
  requantizer->gemm = gemm;
  requantizer->micro = tv_micro_get();
  requantizer->a_zero_point = (uint32_t)(q->a_zero_point + (gemm->a.dtype == TV_INT8 ? 0x80 : 0));
  requantizer->asymmetric = is_asymmetric(q, columns);
  requantizer->epilogue =
      gemm->epilogue != NULL && !tv_epilogue_is_none(gemm->epilogue) ? gemm->epilogue : NULL;
  requantizer->straight_to_bytes = false;
  requantizer->rescale = (tv_rescale){.product_low = q->product_low, .product_high = q->product_high};
  if (gemm->c.dtype == TV_UINT8 || gemm->c.dtype == TV_INT8) {
    settle_bytes(requantizer);
  }
  requantizer->rescale.product_scale = q->product_scale / last_unit(requantizer);
  requantizer->rescale.y_stride = gemm->c.map.stride;
  requantizer->rescale.residual_stride = gemm->residual.map.stride;
}

// With a and b as they are stored, the sum over the depth of (a - az)(b - bz) is
//   sum of a b  -  az * (sum of b - depth * bz)  -  bz * sum of a
// The middle term is where a column starts from. Scales are in units of what the result is rounded to next.
void tv_requantizer_aim(tv_requantizer *requantizer, tv_span columns, const int32_t *weight_sums,
                        int a_offset) {
  const tv_gemm *gemm = requantizer->gemm;
  const tv_gemm_quantization *q = gemm->quantization;
  const tv_rescale_terms terms = {
      .columns = tv_span_length(columns),
      .bias = gemm->bias != NULL ? (const int32_t *)gemm->bias + columns.first : NULL,
      .weight_sums = weight_sums,
      .a_zero_point = requantizer->a_zero_point - (uint32_t)a_offset,
      .b_scales = gemm->c.dtype != TV_INT32 ? q->b_scales + columns.first * q->b_scale_stride : NULL,
      .has_one_scale = q->b_scale_stride == 0,
      .a_scale = q->a_scale,
      .unit = q->offsets != NULL ? q->product_scale : last_unit(requantizer),
      .shifts = q->shifts != NULL ? q->shifts + columns.first : NULL,
      .offsets = q->offsets != NULL ? q->offsets + columns.first : NULL,
      .offset_unit = last_unit(requantizer)};
  requantizer->columns = columns;
  requantizer->micro->quantize->find_terms(&terms, requantizer->starts, requantizer->scales,
                                           requantizer->shifts, requantizer->offsets);
  if (requantizer->asymmetric) {
    const uint32_t per_zero_point = requantizer->a_zero_point * (uint32_t)gemm->depth;
    memset(requantizer->zero_points, 0, sizeof requantizer->zero_points);
    for (int64_t column = 0; column < terms.columns; column++) {
      requantizer->zero_points[column] = b_zero_point(q, columns.first + column);
      ((uint32_t *)requantizer->starts)[column] +=
          per_zero_point * (uint32_t)requantizer->zero_points[column];
    }
  }
  prefetch_terms(gemm, columns.end);
}

static void *element_of(tv_rows rows, int64_t row, int64_t column) {
  const int64_t size = rows.dtype == TV_FLOAT32 || rows.dtype == TV_INT32 ? sizeof(float) : 1;
  return rows.data != NULL ? (char *)rows.data + (tv_row_map_at(rows.map, row) + column) * size : NULL;
}

const tv_rescale *tv_requantizer_point(tv_requantizer *requantizer, int64_t row, int64_t skipped) {
  const tv_gemm *gemm = requantizer->gemm;
  const int64_t column = requantizer->columns.first + skipped;
  tv_rescale *rescale = &requantizer->rescale;
  rescale->scales = requantizer->scales + skipped;
  rescale->shifts = requantizer->shifts + skipped;
  rescale->offsets = gemm->quantization->offsets != NULL ? requantizer->offsets + skipped : NULL;
  rescale->y = element_of(gemm->c, row, column - gemm->c_first_column);
  rescale->residual = element_of(gemm->residual, row, column);
  return rescale;
}

// On their way to bytes, the floats have whole vectors without gaps, which an activation takes as one run.
static void deliver_through_floats(const tv_requantizer *r) {
  _Alignas(TV_ALIGNMENT) float reals[TV_SUM_ROWS * TV_SUM_COLUMNS];
  const bool to_bytes = r->gemm->c.dtype != TV_FLOAT32;
  tv_rescale floats = r->rescale;
  if (to_bytes) {
    floats.y = reals;
    floats.y_stride = tv_round_up(floats.columns, r->micro->width);
    if (floats.residual == NULL) {
      floats.columns = floats.y_stride;
    } else if (floats.columns < floats.y_stride) {
      memset(reals, 0, (size_t)(floats.rows * floats.y_stride) * sizeof *reals);
    }
  }
  r->micro->quantize->to_floats(&floats);
  if (r->epilogue != NULL) {
    r->micro->activation->epilogue(r->epilogue, floats.y, floats.rows, floats.columns, floats.y_stride);
  }
  if (to_bytes) {
    r->micro->quantize->floats_to_bytes(&r->rescale, reals, floats.y_stride,
                                        1 / r->gemm->quantization->c_scale);
  }
}

void tv_requantizer_deliver(tv_requantizer *requantizer, tv_span rows, const int32_t *sums) {
  const tv_gemm *gemm = requantizer->gemm;
  const bool one_by_one =
      gemm->c.dtype == TV_INT32 || gemm->c.map.offsets != NULL || gemm->residual.map.offsets != NULL;
  tv_rescale *rescale = &requantizer->rescale;
  rescale->columns = tv_span_length(requantizer->columns);
  for (int64_t row = rows.first; row < rows.end; row += rescale->rows) {
    tv_requantizer_point(requantizer, row, 0);
    rescale->rows = one_by_one ? 1 : tv_min(rows.end - row, TV_SUM_ROWS);
    rescale->sums = sums + (row - rows.first) * TV_SUM_COLUMNS;
    if (gemm->c.dtype == TV_INT32) {
      memcpy(rescale->y, rescale->sums, (size_t)rescale->columns * sizeof *sums);
    } else if (requantizer->straight_to_bytes) {
      requantizer->micro->quantize->to_bytes(rescale);
    } else {
      deliver_through_floats(requantizer);
    }
  }
}

void tv_requantizer_finish(const tv_requantizer *requantizer, tv_span rows, tv_span columns) {
  const tv_gemm *gemm = requantizer->gemm;
  const uint8_t *table = gemm->quantization->table;
  const int64_t length = tv_span_length(columns);
  const int64_t run = gemm->c.map.offsets == NULL && gemm->c.map.stride == length ? tv_span_length(rows) : 1;
  for (int64_t row = rows.first; table != NULL && row < rows.end; row += run) {
    uint8_t *bytes = element_of(gemm->c, row, columns.first - gemm->c_first_column);
    requantizer->micro->look_up(table, bytes, run * length, bytes);
  }
}
