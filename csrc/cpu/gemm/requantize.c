#include "cpu/gemm/requantize.h"

#include <string.h>

#include "base/memory.h"
#include "cpu/simd/compiler.h"

enum { CHUNK = 16 };  // Loops of a constant length become vector code.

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

// A clamp costs nothing once it is part of the saturation.
static void settle_bytes(tv_requantizer *r) {
  const tv_gemm *gemm = r->gemm;
  const tv_gemm_quantization *q = gemm->quantization;
  const tv_byte_range whole = tv_quantized_range(gemm->c.dtype, q->c_zero_point);
  const float residual_scale = q->residual_scale / q->c_scale;
  float low = 0;
  float high = 0;
  r->straight_to_bytes = (r->epilogue == NULL || tv_epilogue_as_clamp(r->epilogue, &low, &high)) &&
                         (gemm->residual.data == NULL || gemm->residual.dtype != TV_FLOAT32);
  r->rescale = (tv_rescale){.range = whole,
                            .sum_low = q->sum_low,
                            .sum_high = q->sum_high,
                            .sum_scale = q->sum_scale / q->c_scale,
                            .residual_scale = residual_scale,
                            .residual_shift = -q->residual_zero_point * residual_scale};
  if (r->straight_to_bytes && r->epilogue != NULL) {
    r->rescale.range.low = fminf(fmaxf(low / q->c_scale, whole.low), whole.high);
    r->rescale.range.high = fminf(fmaxf(high / q->c_scale, whole.low), whole.high);
  }
}

void tv_requantizer_start(tv_requantizer *requantizer, const tv_gemm *gemm, tv_span columns) {
  const tv_gemm_quantization *q = gemm->quantization;
  *requantizer = (tv_requantizer){
      .gemm = gemm,
      .micro = tv_micro_get(),
      .a_zero_point = (uint32_t)(q->a_zero_point + (gemm->a.dtype == TV_INT8 ? 0x80 : 0)),
      .asymmetric = is_asymmetric(q, columns),
      .epilogue = gemm->epilogue != NULL && !tv_epilogue_is_none(gemm->epilogue) ? gemm->epilogue : NULL};
  if (gemm->c.dtype == TV_UINT8 || gemm->c.dtype == TV_INT8) {
    settle_bytes(requantizer);
  }
  requantizer->rescale.scales = requantizer->scales;
  requantizer->rescale.shifts = requantizer->shifts;
}

// With a and b as they are stored, the sum over the depth of (a - az)(b - bz) is
//   sum of a b  -  az * (sum of b - depth * bz)  -  bz * sum of a
// The middle term is where a column starts from.
static void find_starts(tv_requantizer *r, const int32_t *restrict weight_sums, int a_offset) {
  const tv_gemm *gemm = r->gemm;
  const int64_t count = tv_span_length(r->columns);
  uint32_t *starts = (uint32_t *)r->starts;
  memset(starts, 0, sizeof r->starts);
  if (gemm->bias != NULL) {
    memcpy(starts, (const int32_t *)gemm->bias + r->columns.first, (size_t)count * sizeof *starts);
  }
  const uint32_t per_weight = r->a_zero_point - (uint32_t)a_offset;
  for (int64_t first = 0; per_weight != 0 && first < count; first += CHUNK) {
    for (int i = 0; i < CHUNK; i++) {
      starts[first + i] -= per_weight * (uint32_t)weight_sums[first + i];
    }
  }
  const uint32_t per_zero_point = r->a_zero_point * (uint32_t)gemm->depth;
  for (int64_t column = 0; r->asymmetric && column < count; column++) {
    r->zero_points[column] = b_zero_point(gemm->quantization, r->columns.first + column);
    starts[column] += per_zero_point * (uint32_t)r->zero_points[column];
  }
}

// In units of what the rescaled sum is rounded to next.
static void find_scales(tv_requantizer *r) {
  const tv_gemm_quantization *q = r->gemm->quantization;
  const int64_t count = tv_span_length(r->columns);
  if (q->b_scale_stride != 0) {
    memcpy(r->scales, q->b_scales + r->columns.first, (size_t)count * sizeof(float));
  }
  if (q->shifts != NULL) {
    memcpy(r->shifts, q->shifts + r->columns.first, (size_t)count * sizeof(float));
  }
  const float a_scale = q->a_scale;
  const float b_scale = q->b_scales[0];
  const float unit = !r->straight_to_bytes ? 1 : r->gemm->residual.data != NULL ? q->sum_scale : q->c_scale;
  for (int64_t first = 0; first < count; first += CHUNK) {
    float *scales = r->scales + first;
    float *shifts = r->shifts + first;
    for (int i = 0; q->b_scale_stride == 0 && i < CHUNK; i++) {
      scales[i] = b_scale;
    }
    for (int i = 0; i < CHUNK; i++) {
      scales[i] = a_scale * scales[i] / unit;
    }
    for (int i = 0; q->shifts != NULL && i < CHUNK; i++) {
      shifts[i] /= unit;
    }
  }
}

// They are small, but have long left the cache.
static void prefetch_terms(const tv_gemm *gemm, int64_t column) {
  const tv_gemm_quantization *q = gemm->quantization;
  const void *vectors[] = {gemm->bias, q->shifts, q->b_scale_stride != 0 ? q->b_scales : NULL};
  for (size_t index = 0; index < TV_COUNT_OF(vectors); index++) {
    for (size_t byte = 0; vectors[index] != NULL && byte < TV_SUM_COLUMNS * sizeof(float);
         byte += TV_ALIGNMENT) {
      tv_prefetch((uintptr_t)vectors[index] + (size_t)column * sizeof(float) + byte);
    }
  }
}

void tv_requantizer_aim(tv_requantizer *requantizer, tv_span columns, const int32_t *weight_sums,
                        int a_offset) {
  requantizer->columns = columns;
  requantizer->rescale.columns = tv_span_length(columns);
  find_starts(requantizer, weight_sums, a_offset);
  if (requantizer->gemm->c.dtype != TV_INT32) {
    find_scales(requantizer);
  }
  prefetch_terms(requantizer->gemm, columns.end);
}

static void *element_of(tv_rows rows, int64_t row, int64_t column) {
  const int64_t size = rows.dtype == TV_FLOAT32 || rows.dtype == TV_INT32 ? sizeof(float) : 1;
  return rows.data != NULL ? (char *)rows.data + (tv_row_map_at(rows.map, row) + column) * size : NULL;
}

static void deliver_through_floats(const tv_requantizer *r, tv_rescale rescale) {
  _Alignas(TV_ALIGNMENT) float reals[TV_SUM_ROWS * TV_SUM_COLUMNS];
  const tv_gemm *gemm = r->gemm;
  uint8_t *bytes = gemm->c.dtype != TV_FLOAT32 ? rescale.y : NULL;
  if (bytes != NULL) {
    rescale.y = reals;
    rescale.y_stride = TV_SUM_COLUMNS;
  }
  r->micro->quantize->to_floats(&rescale);
  if (r->epilogue != NULL) {
    r->micro->activation->epilogue(r->epilogue, rescale.y, rescale.rows, rescale.columns, rescale.y_stride);
  }
  for (int64_t row = 0; bytes != NULL && row < rescale.rows; row++) {
    r->micro->quantize->quantize(reals + row * TV_SUM_COLUMNS, rescale.columns, gemm->quantization->c_scale,
                                 &rescale.range, bytes + row * gemm->c.map.stride);
  }
}

void tv_requantizer_deliver(tv_requantizer *requantizer, tv_span rows, const int32_t *sums) {
  const tv_gemm *gemm = requantizer->gemm;
  const int64_t column = requantizer->columns.first;
  const bool one_by_one =
      gemm->c.dtype == TV_INT32 || gemm->c.map.offsets != NULL || gemm->residual.map.offsets != NULL;
  tv_rescale *rescale = &requantizer->rescale;
  rescale->rows = one_by_one ? 1 : tv_span_length(rows);
  rescale->y_stride = gemm->c.map.stride;
  rescale->residual_stride = gemm->residual.map.stride;
  for (int64_t row = rows.first; row < rows.end; row += rescale->rows) {
    rescale->sums = sums + (row - rows.first) * TV_SUM_COLUMNS;
    rescale->y = element_of(gemm->c, row, column - gemm->c_first_column);
    rescale->residual = element_of(gemm->residual, row, column);
    if (gemm->c.dtype == TV_INT32) {
      memcpy(rescale->y, rescale->sums, (size_t)rescale->columns * sizeof *sums);
    } else if (requantizer->straight_to_bytes) {
      requantizer->micro->quantize->to_bytes(rescale);
    } else {
      deliver_through_floats(requantizer, *rescale);
    }
  }
}
