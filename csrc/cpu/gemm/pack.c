// Brings A and B into the forms that a kernel reads, by its own packers.
#include <string.h>

#include "base/memory.h"
#include "cpu/common/convert.h"
#include "cpu/gemm/block.h"
#include "cpu/gemm/int8_panels.h"
#include "cpu/micro/quantize.h"

enum {
  CONVERTED_ROWS = 64,  // of a panel, that wait on the stack to be packed
  BAND_ROWS = 16,
};

// The piece's source has another type than the packer reads. Its dense axis, if it has one, stays dense.
static void convert_and_pack(const tv_gemm_kernel *kernel, tv_dtype dtype, tv_gemm_piece piece) {
  _Alignas(TV_ALIGNMENT) double converted[CONVERTED_ROWS * TV_GEMM_MAX_COLUMNS];
  const bool by_columns = piece.columns == 1 || (piece.row_stride == 1 && piece.column_stride != 1);
  const int64_t length = by_columns ? piece.rows : piece.columns;
  const int64_t along = by_columns ? piece.row_stride : piece.column_stride;
  const int64_t across = by_columns ? piece.column_stride : piece.row_stride;
  for (int64_t line = 0; line < (by_columns ? piece.columns : piece.rows); line++) {
    const void *source = tv_gemm_advance(piece.source, line * across, dtype);
    void *target = tv_gemm_advance(converted, line * length, kernel->sums);
    if (along == 1) {
      tv_cpu_convert(length, dtype, source, kernel->sums, target);
    } else {
      tv_dtype_convert(length, dtype, source, along, kernel->sums, target, 1);
    }
  }
  piece.source = converted;
  piece.row_stride = by_columns ? 1 : length;
  piece.column_stride = by_columns ? length : 1;
  kernel->pack_b(&piece);
}

static void pack_strided(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, tv_span steps,
                         tv_span columns, void *target) {
  const tv_gemm_piece piece = {
      .source =
          tv_gemm_advance(b->data, steps.first * b->row_stride + columns.first * b->column_stride, b->dtype),
      .row_stride = b->row_stride,
      .column_stride = b->column_stride,
      .rows = tv_span_length(steps),
      .columns = tv_span_length(columns),
      .target = target,
      .target_stride = tv_gemm_padded_width(kernel, tv_span_length(columns))};
  if (b->dtype != kernel->sums) {
    convert_and_pack(kernel, b->dtype, piece);
  } else {
    kernel->pack_b(&piece);
  }
}

static void pack_strips(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, tv_span steps, tv_span columns,
                        void *panel) {
  const int64_t width = tv_gemm_padded_width(kernel, tv_span_length(columns));
  const int64_t column_bytes = tv_block_strip_bytes(&b->blocks, 1);
  for (int64_t offset = 0; offset < width; offset += kernel->lanes) {
    kernel->pack_strip(&b->blocks, (const char *)b->data + (columns.first + offset) * column_bytes,
                       steps.first, steps.end, tv_gemm_advance(panel, offset * kernel->step, kernel->b),
                       width);
  }
}

// Dense rows go through all panels in thin bands, so that memory is read in long runs.
static int64_t band_rows(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, int64_t steps,
                         int64_t panels) {
  if (b->layout == TV_GEMM_STRIPS) {
    return steps;
  }
  if (b->dtype != kernel->sums) {
    return CONVERTED_ROWS;
  }
  return b->column_stride == 1 && panels > 1 ? BAND_ROWS : steps;
}

void tv_gemm_pack(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, tv_span steps, tv_span columns,
                  void *packed) {
  const int64_t depth = tv_span_length(steps);
  const int64_t panels = tv_gemm_panel_count(kernel, tv_span_length(columns));
  if (tv_gemm_is_int8(kernel)) {
    const tv_int8_filter filter = tv_int8_filter_of(kernel, b, depth, tv_span_length(columns));
    const int64_t first = steps.first * b->row_stride + columns.first * b->column_stride;
    tv_int8_filter_pack(&filter, tv_gemm_advance(b->data, first, b->dtype), (tv_span){0, panels}, packed);
    return;
  }
  const int64_t band = band_rows(kernel, b, depth, panels);
  for (int64_t step = 0; step < depth; step += band) {
    for (int64_t index = 0; index < panels; index++) {
      const tv_span panel = tv_gemm_panel_columns(kernel, tv_span_length(columns), index);
      const int64_t offset = tv_gemm_packed_bytes(kernel, depth, panel.first) +
                             tv_gemm_packed_bytes(kernel, step, tv_span_length(panel));
      (b->layout == TV_GEMM_STRIPS ? pack_strips : pack_strided)(
          kernel, b, (tv_span){steps.first + step, tv_min(steps.first + step + band, steps.end)},
          (tv_span){columns.first + panel.first, columns.first + panel.end}, (char *)packed + offset);
    }
  }
}

tv_gemm_view tv_gemm_take_b(const tv_gemm *gemm, tv_span steps, tv_span columns) {
  const tv_gemm_matrix *b = &gemm->b;
  tv_gemm_view view = {.data = b->data,
                       .steps = {0, gemm->depth},
                       .columns = {0, gemm->columns},
                       .is_packed = b->layout == TV_GEMM_PANELS,
                       .element_bytes = tv_gemm_size(gemm->kernel->b),
                       .row_stride = b->row_stride,
                       .column_stride = b->column_stride};
  if (gemm->depth == 0 && gemm->quantization == NULL) {
    view = (tv_gemm_view){.data = gemm->c.data, .columns = view.columns};  // never read
  } else if (tv_gemm_packs_b(gemm)) {
    tv_gemm_pack(gemm->kernel, b, steps, columns, gemm->scratch);
    view = (tv_gemm_view){gemm->scratch, steps, columns, true, view.element_bytes, 0, 0};
  } else if (b->layout == TV_GEMM_STRIPS) {
    view.element_bytes = tv_block_strip_bytes(&b->blocks, 1);
    view.row_stride = 0;
    view.column_stride = 1;
  }
  return view;
}

// Signed bytes become 128 higher, as their zero point does.
static void pack_bytes(tv_dtype dtype, const uint8_t *row, int64_t count, int64_t padded, uint8_t *target) {
  if (dtype == TV_INT8) {
    tv_micro_get()->quantize->flip_signs(row, count, target);
  } else {
    memcpy(target, row, (size_t)count);
  }
  memset(target + count, 0, (size_t)(padded - count));
}

tv_rows tv_gemm_take_a(const tv_gemm *gemm, tv_span rows, tv_span steps) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  if (!tv_gemm_packs_a(gemm)) {
    return tv_rows_from(gemm->a, rows.first, 0);
  }
  const tv_rows source = tv_rows_from(gemm->a, rows.first, steps.first);
  const int64_t stride = tv_gemm_packed_a_stride(gemm, tv_span_length(steps));
  char *packed = gemm->scratch + tv_gemm_b_room(gemm);
  // A row that is both converted and rewritten waits after the last.
  void *spare = tv_gemm_advance(packed, tv_span_length(rows) * stride, kernel->a);
  for (int64_t row = 0; row < tv_span_length(rows); row++) {
    const void *given = tv_gemm_advance(source.data, tv_row_map_at(source.map, row), source.dtype);
    void *target = tv_gemm_advance(packed, row * stride, kernel->a);
    if (gemm->quantization != NULL) {
      pack_bytes(source.dtype, given, tv_span_length(steps), stride, target);
    } else if (source.dtype != kernel->a) {
      void *converted = kernel->pack_a != NULL ? spare : target;
      tv_cpu_convert(tv_span_length(steps), source.dtype, given, kernel->a, converted);
      given = converted;
    }
    if (kernel->pack_a != NULL) {
      kernel->pack_a(&gemm->b.blocks, given, target);
    }
  }
  return (tv_rows){kernel->a, packed, {stride, NULL}};
}
