// Brings A and B into the forms that a kernel reads, by its own packers.
#include <string.h>

#include "base/memory.h"
#include "cpu/common/convert.h"
#include "cpu/gemm/block.h"
#include "cpu/gemm/int8_panels.h"
#include "cpu/micro/quantize.h"

enum {
  BAND_ROWS = 16,
  // A B of another type than the packer reads waits on the stack, in blocks of so many elements.
  CONVERTED_COUNT = 4 * BAND_ROWS * TV_GEMM_MAX_COLUMNS,
};

// A strided matrix from that step and column on.
static tv_gemm_matrix matrix_from(const tv_gemm_matrix *b, int64_t step, int64_t column) {
  const void *data = tv_gemm_advance(b->data, step * b->row_stride + column * b->column_stride, b->dtype);
  return tv_gemm_strided(b->dtype, data, b->row_stride, b->column_stride);
}

// A copy of the first rows and columns in another type. Their dense axis, if they have one, stays dense.
static tv_gemm_matrix convert_block(tv_gemm_matrix b, int64_t rows, int64_t columns, tv_dtype dtype,
                                    void *room) {
  const bool by_columns = columns == 1 || (b.row_stride == 1 && b.column_stride != 1);
  const int64_t length = by_columns ? rows : columns;
  const int64_t along = by_columns ? b.row_stride : b.column_stride;
  const int64_t across = by_columns ? b.column_stride : b.row_stride;
  const int64_t lines = by_columns ? columns : rows;
  const int64_t together = across == length * along ? lines : 1;
  for (int64_t line = 0; line < lines; line += together) {
    const void *source = tv_gemm_advance(b.data, line * across, b.dtype);
    void *target = tv_gemm_advance(room, line * length, dtype);
    if (along == 1) {
      tv_cpu_convert(together * length, b.dtype, source, dtype, target);
    } else {
      tv_dtype_convert(together * length, b.dtype, source, along, dtype, target, 1);
    }
  }
  return tv_gemm_strided(dtype, room, by_columns ? 1 : length, by_columns ? length : 1);
}

// Where a packed matrix of that depth has that step of a panel.
static void *place_in(const tv_gemm_kernel *kernel, void *packed, int64_t depth, tv_span panel,
                      int64_t step) {
  return (char *)packed + tv_gemm_packed_bytes(kernel, depth, panel.first) +
         tv_gemm_packed_bytes(kernel, step, tv_span_length(panel));
}

// Dense rows go through all panels in thin bands, so that memory is read in long runs.
static int64_t band_rows(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, int64_t depth,
                         int64_t columns) {
  if (b->dtype == kernel->sums) {
    return b->column_stride == 1 && columns > kernel->widest_panel ? BAND_ROWS : depth;
  }
  const int64_t width = b->column_stride == 1 ? columns : tv_min(columns, kernel->widest_panel);
  return tv_max(CONVERTED_COUNT / tv_max(width, 1) & -BAND_ROWS, BAND_ROWS);
}

static void pack_strided(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, int64_t depth,
                         int64_t columns, void *packed) {
  _Alignas(TV_ALIGNMENT) double room[CONVERTED_COUNT];
  const bool converts = b->dtype != kernel->sums;
  const int64_t band = band_rows(kernel, b, depth, columns);
  for (int64_t step = 0; step < depth; step += band) {
    const int64_t rows = tv_min(band, depth - step);
    tv_gemm_matrix source = matrix_from(b, step, 0);
    tv_span held = {0, converts ? 0 : columns};  // by the source
    for (tv_span panel = {0, 0}; panel.end < columns;) {
      panel = tv_gemm_panel_from(kernel, columns, panel.end);
      if (panel.end > held.end) {
        const int64_t limit = panel.first + CONVERTED_COUNT / rows;
        held = (tv_span){panel.first,
                         limit < columns ? tv_gemm_panel_around(kernel, columns, limit).first : columns};
        source =
            convert_block(matrix_from(b, step, held.first), rows, tv_span_length(held), kernel->sums, room);
      }
      kernel->pack_b(&(tv_gemm_piece){.source = matrix_from(&source, 0, panel.first - held.first).data,
                                      .row_stride = source.row_stride,
                                      .column_stride = source.column_stride,
                                      .rows = rows,
                                      .columns = tv_span_length(panel),
                                      .target = place_in(kernel, packed, depth, panel, step),
                                      .target_stride = tv_gemm_padded_width(kernel, tv_span_length(panel))});
    }
  }
}

static void pack_strips(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, tv_span steps, tv_span columns,
                        void *packed) {
  const int64_t column_bytes = tv_block_strip_bytes(&b->blocks, 1);
  for (tv_span panel = {0, 0}; panel.end < tv_span_length(columns);) {
    panel = tv_gemm_panel_from(kernel, tv_span_length(columns), panel.end);
    const char *strips = (const char *)b->data + (columns.first + panel.first) * column_bytes;
    void *target = place_in(kernel, packed, tv_span_length(steps), panel, 0);
    const int64_t width = tv_gemm_padded_width(kernel, tv_span_length(panel));
    for (int64_t column = 0; column < width; column += kernel->lanes) {
      kernel->pack_strip(&b->blocks, strips + column * column_bytes, steps.first, steps.end,
                         tv_gemm_advance(target, column * kernel->step, kernel->b), width);
    }
  }
}

void tv_gemm_pack(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, tv_span steps, tv_span columns,
                  void *packed) {
  if (b->layout == TV_GEMM_STRIPS) {
    pack_strips(kernel, b, steps, columns, packed);
    return;
  }
  const tv_gemm_matrix some = matrix_from(b, steps.first, columns.first);
  if (tv_gemm_is_int8(kernel)) {
    const tv_int8_filter filter =
        tv_int8_filter_of(kernel, b, tv_span_length(steps), tv_span_length(columns));
    tv_int8_filter_pack(&filter, some.data, (tv_span){0, tv_int8_filter_panels(&filter)}, packed);
    return;
  }
  pack_strided(kernel, &some, tv_span_length(steps), tv_span_length(columns), packed);
}

tv_gemm_view tv_gemm_take_b(const tv_gemm *gemm, tv_span steps, tv_span columns) {
  const tv_gemm_matrix *b = &gemm->b;
  tv_gemm_view view = {.data = b->data,
                       .steps = {0, gemm->depth},
                       .columns = {0, gemm->columns},
                       .is_packed = b->layout == TV_GEMM_PANELS,
                       .element_bytes = tv_real_size(gemm->kernel->b),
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

// Pads each row with zeros. Signed bytes become 128 higher, as their zero point does.
static void pack_bytes(tv_rows a, tv_span rows, int64_t depth, int64_t stride, uint8_t *packed) {
  const bool flips = a.dtype == TV_INT8;
  const int64_t count = tv_span_length(rows) * stride;
  const uint8_t *bytes = a.data;
  if (flips && stride == depth && tv_rows_are_joined(a, depth)) {
    tv_micro_get()->quantize->flip_signs(bytes + rows.first * depth, count, packed);
    return;
  }
  memset(packed, flips ? 0x80 : 0, (size_t)count);
  for (int64_t row = rows.first; row < rows.end; row++) {
    memcpy(packed + (row - rows.first) * stride, bytes + tv_row_map_at(a.map, row), (size_t)depth);
  }
  if (flips) {
    tv_micro_get()->quantize->flip_signs(packed, count, packed);
  }
}

// For a kernel with a `pack_a`. A row that has to be converted first waits after the last.
static void rewrite_rows(const tv_gemm *gemm, tv_rows source, int64_t rows, int64_t stride, float *packed) {
  for (int64_t row = 0; row < rows; row++) {
    const void *given = tv_rows_at(source, row);
    if (source.dtype != TV_FLOAT32) {
      tv_cpu_convert(gemm->depth, source.dtype, given, TV_FLOAT32, packed + rows * stride);
      given = packed + rows * stride;
    }
    gemm->kernel->pack_a(&gemm->b.blocks, given, packed + row * stride);
  }
}

tv_rows tv_gemm_take_a(const tv_gemm *gemm, tv_span rows, tv_span steps) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  if (!tv_gemm_packs_a(gemm)) {
    return tv_rows_from(gemm->a, rows.first, 0);
  }
  const tv_rows source = tv_rows_from(gemm->a, rows.first, steps.first);
  const int64_t stride = tv_gemm_packed_a_stride(gemm, tv_span_length(steps));
  void *room = gemm->scratch + tv_gemm_b_room(gemm);
  const tv_rows packed = {kernel->a, room, {stride, NULL}};
  if (gemm->quantization != NULL) {
    pack_bytes(gemm->a, rows, gemm->depth, stride, room);
  } else if (kernel->pack_a != NULL) {
    rewrite_rows(gemm, source, tv_span_length(rows), stride, room);
  } else {
    tv_rows_convert(source, packed, tv_span_length(rows), tv_span_length(steps));
  }
  return packed;
}

void tv_rows_convert(tv_rows source, tv_rows target, int64_t rows, int64_t columns) {
  const int64_t together =
      tv_rows_are_joined(source, columns) && tv_rows_are_joined(target, columns) ? rows : 1;
  for (int64_t row = 0; row < rows; row += together) {
    tv_cpu_convert(together * columns, source.dtype, tv_rows_at(source, row), target.dtype,
                   tv_rows_at(target, row));
  }
}
