#include "tensor/encoded_join.h"

#include "base/map.h"
#include "base/memory.h"

// Some lines of the bytes that a constant loads.
typedef struct line_range {
  tv_constant *stored;
  tv_encoding encoding;
  int64_t total;  // of its lines
  int64_t first;
  int64_t count;
} line_range;

// A matrix that is made of such ranges.
typedef struct joint {
  tv_encoding encoding;
  int64_t line_count;
  int range_count;
  line_range ranges[TV_MAX_JOINED];
} joint;

static void copy_lines(const line_range *range, void *bytes, const tv_blocks *target, int64_t first) {
  const tv_blocks source = tv_blocks_at(range->encoding, range->total * range->encoding.length, bytes);
  tv_tile_row tile[TV_MAX_WEIGHT_BLOCK];
  // At most one of the two is a stack of matrices, and a tile must not reach from one of those into the next.
  const bool to_stack = target->encoding.inner > 1 && target->encoding.inner < range->count;
  for (tv_tile_place place = {0}; tv_blocks_next_tile(to_stack ? target->encoding : source.encoding,
                                                      range->count, TV_TILE_LINES, &place);) {
    tv_tile_place from = place;
    tv_tile_place to = place;
    from.line += range->first;
    to.line += first;
    tv_blocks_read_tile(&source, from, tile);
    tv_blocks_write_tile(target, to, tile);
    for (int64_t line = 0; line < place.lines; line++) {
      const int64_t block = tv_line_block(source.encoding, from.line + line, place.row);
      tv_blocks_set_grid(target, tv_line_block(target->encoding, to.line + line, place.row),
                         tv_blocks_scale(&source, block), source.zeros[block]);
    }
  }
}

static tv_status load_joint(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const joint *whole = context;
  *out_tensor = *description;
  TV_TRY(tv_tensor_allocate(out_tensor, NULL));
  memset(out_tensor->data, 0, tv_tensor_bytes(out_tensor));
  const tv_blocks target =
      tv_blocks_at(whole->encoding, whole->line_count * whole->encoding.length, out_tensor->data);
  int64_t first = 0;
  for (const line_range *range = whole->ranges; range < whole->ranges + whole->range_count; range++) {
    tv_tensor stored = {0};
    tv_status status = tv_constant_load(range->stored, &stored);
    if (status != TV_OK) {
      tv_tensor_release(out_tensor);
      return status;
    }
    copy_lines(range, stored.data, &target, first);
    first += range->count;
    tv_tensor_release(&stored);
  }
  return TV_OK;
}

static void release_joint(void *context) {
  joint *whole = context;
  for (int index = 0; index < whole->range_count; index++) {
    tv_constant_release(whole->ranges[index].stored);
  }
  tv_free(whole);
}

static tv_status create_stored(const joint *whole, const tv_tensor *bytes, tv_recipe recipe,
                               uint64_t identity, tv_constant **out_stored) {
  joint *context = tv_allocate(1, sizeof *context);
  if (context == NULL) {
    return tv_out_of_memory();
  }
  *context = *whole;
  for (int index = 0; index < whole->range_count; index++) {
    recipe.depth =
        (int)tv_max(recipe.depth, tv_constant_retain(whole->ranges[index].stored)->recipe.depth + 1);
  }
  recipe.load = load_joint;
  recipe.release = release_joint;
  recipe.context = context;
  return tv_constant_create_lazy(bytes, recipe, identity, out_stored);
}

// Each part is in turn a range of the whole's lines.
static tv_status entrust_parts(void *context, tv_constant *keeper) {
  const joint *whole = context;
  int64_t first = 0;
  for (const line_range *part = whole->ranges; part < whole->ranges + whole->range_count; part++) {
    const joint back = {
        part->encoding, part->count, 1, {{keeper, whole->encoding, whole->line_count, first, part->count}}};
    first += part->count;
    if (tv_constant_needs_keeper(part->stored)) {
      tv_constant *own_keeper = NULL;
      TV_TRY(create_stored(&back, &part->stored->tensor, (tv_recipe){0}, 0, &own_keeper));
      tv_status status = tv_constant_entrust(part->stored, own_keeper);
      tv_constant_release(own_keeper);
      TV_TRY(status);
    }
  }
  return TV_OK;
}

tv_status tv_constant_join_lines(tv_constant *const *parts, int count, int axis, tv_constant **out_constant) {
  joint whole = {.encoding = parts[0]->encoding, .range_count = count};
  uint64_t identity = 0;
  for (int index = 0; index < count; index++) {
    const int64_t lines = tv_tensor_count(&parts[index]->tensor) / whole.encoding.length;
    whole.ranges[index] = (line_range){parts[index]->stored, parts[index]->encoding, lines, 0, lines};
    whole.line_count += lines;
    identity = tv_hash(identity, &parts[index]->identity, sizeof identity);
  }
  whole.encoding.inner = axis == 0 ? whole.line_count : 1;
  int64_t dims[2];
  dims[axis] = whole.encoding.length;
  dims[1 - axis] = whole.line_count;
  tv_tensor matrix;
  tv_tensor bytes;
  tv_constant *stored = NULL;
  TV_TRY(tv_tensor_init(&matrix, parts[0]->tensor.dtype, 2, dims));
  TV_TRY(tv_encoding_describe(whole.encoding, &matrix, &bytes));
  TV_TRY(create_stored(&whole, &bytes, (tv_recipe){.entrust = entrust_parts},
                       tv_encoded_identity("joined", identity, whole.encoding), &stored));
  tv_status status = tv_constant_create_encoded(&matrix, whole.encoding, stored, out_constant);
  tv_constant_release(stored);
  return status;
}
