// This folder has data apart from any graph: tensors, their element types (dtype.h), constants that need not
// be in memory (constant.h), narrow encodings of weights (encoding.h), and the strided loop (walk.h). Start
// with this file, which describes values at run time.
//
// A tensor's dimensions are always in ONNX's logical order. Layout is only a matter of strides: a
// channels-last image is still (N, C, H, W), with a channel stride of 1. That makes transposes, slices,
// broadcasts and most reshapes free, and keeps shape inference and hooks unaware of layout.
#pragma once

#include <stdint.h>

#include "base/allocator.h"
#include "base/blob.h"
#include "base/region.h"
#include "base/threads.h"
#include "tensor/dtype.h"

#define TV_MAX_RANK 12
// No tensor has more elements, even with its zero sizes counted as one. Far from overflow, so once a shape
// has passed tv_tensor_init, sizes, strides and byte offsets need no further checks.
#define TV_MAX_ELEMENTS ((int64_t)1 << 48)

typedef enum tv_kind {
  TV_TENSOR,
  TV_SEQUENCE,  // Of tensors or of maps; see collection.h.
  TV_MAP,
  TV_NOTHING,  // An empty optional. A full one is simply its content.
} tv_kind;

struct tv_backend;

typedef struct tv_tensor {
  tv_kind kind;
  tv_dtype dtype;  // Of a sequence's tensors, or of a map's values.
  int rank;
  void *data;  // Element (0, ..., 0), aligned to its type.
  // One reference, if the tensor owns its memory. NULL if that is borrowed: from an arena, say, or a feed.
  tv_blob *storage;
  const struct tv_backend *device;  // Whose memory `data` is in; NULL for the host's.
  int64_t dims[TV_MAX_RANK];
  int64_t strides[TV_MAX_RANK];  // In elements. May be zero or negative; meaningless where the size is 1.
} tv_tensor;

// Describes a dense row-major tensor with no data, after checking the rank and the sizes.
TV_MUST_USE tv_status tv_tensor_init(tv_tensor *tensor, tv_dtype dtype, int rank, const int64_t *dims);
// Gives a tensor that is dense in some order its own uninitialised memory. `allocator` may be NULL.
TV_MUST_USE tv_status tv_tensor_allocate(tv_tensor *tensor, tv_allocator *allocator);
// Drops the storage, if any, and clears `data`. Safe to repeat.
void tv_tensor_release(tv_tensor *tensor);

static inline int64_t tv_dims_product(const int64_t *dims, int begin, int end) {
  int64_t product = 1;
  for (int axis = begin; axis < end; axis++) {
    product *= dims[axis];
  }
  return product;
}

static inline int64_t tv_tensor_count(const tv_tensor *tensor) {
  return tv_dims_product(tensor->dims, 0, tensor->rank);
}

static inline size_t tv_tensor_bytes(const tv_tensor *tensor) {
  return (size_t)tv_tensor_count(tensor) * tv_dtype_size(tensor->dtype);
}

bool tv_tensor_same_shape(const tv_tensor *a, const tv_tensor *b);
tv_phrase tv_tensor_phrase(const tv_tensor *tensor);  // "float32 (1, 3, 224, 224)"

// Layout. An order lists the axes from the outermost in memory to the innermost.
typedef struct tv_order {
  int axes[TV_MAX_RANK];
} tv_order;

tv_order tv_order_row_major(void);
tv_order tv_order_channels_last(int rank);  // 0, 2, 3, ..., 1
// By falling stride. Axes of size 1 or stride 0, which have no say, stay near their logical place.
tv_order tv_tensor_order(const tv_tensor *tensor);
void tv_tensor_set_order(tv_tensor *tensor, tv_order order);  // Makes the strides dense in that order.
// An empty tensor is dense in every order.
bool tv_tensor_has_order(const tv_tensor *tensor, tv_order order);
bool tv_tensor_is_dense(const tv_tensor *tensor);  // Row-major.
// For tensors of one shape: whether the strides agree wherever they matter.
bool tv_tensor_same_layout(const tv_tensor *a, const tv_tensor *b);

// One element of a numeric or bool tensor with any strides, by its row-major index. For parameters, not
// loops.
int64_t tv_tensor_get_int(const tv_tensor *tensor, int64_t index);
double tv_tensor_get_float(const tv_tensor *tensor, int64_t index);

// Copies between tensors of one shape that do not overlap, with any strides, converting by tv_dtype_convert
// if the types differ. Strings are copied as pointers.
void tv_tensor_copy(const tv_tensor *source, const tv_tensor *target, tv_team *team);
// A dense row-major copy that owns all that it refers to, strings included. Collections are shared.
TV_MUST_USE tv_status tv_tensor_clone(const tv_tensor *source, tv_allocator *allocator,
                                      tv_tensor *out_tensor);
// A dense row-major tensor that outlives `source`: another reference where that is enough, or else a clone.
TV_MUST_USE tv_status tv_tensor_keep(const tv_tensor *source, tv_allocator *allocator, tv_tensor *out_tensor);

const tv_string *tv_string_create(tv_region *region, const char *bytes,
                                  size_t length);  // NULL without memory.
