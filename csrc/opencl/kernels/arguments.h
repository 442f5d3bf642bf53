// What the host passes to kernels by value. Both sides compile this file, so it has only int and float, whose
// layout they agree on. Strides count elements.
#ifndef TV_CL_ARGUMENTS_H
#define TV_CL_ARGUMENTS_H

#define TV_CL_MAX_RANK 6
#define TV_CL_MAX_OPERANDS 7
#define TV_CL_MAX_MASKS 3
#define TV_CL_SPATIAL_RANK 3

// Positions, numbered in row-major order, and where each lies in several operands.
typedef struct tv_cl_space {
  int count;
  int rank;
  int dims[TV_CL_MAX_RANK];
  int strides[TV_CL_MAX_OPERANDS][TV_CL_MAX_RANK];
} tv_cl_space;

// activation(x) * scale + shift. The kind of activation is compiled in.
typedef struct tv_cl_epilogue {
  float alpha;
  float beta;
  float scale;
  float shift;
} tv_cl_epilogue;

typedef struct tv_cl_window_axis {
  int input;
  int output;
  int taps;
  int stride;
  int dilation;
  int pad_begin;
  int pad_end;
} tv_cl_window_axis;

// A window over an image with three spatial axes, some of which may have size 1.
typedef struct tv_cl_window {
  tv_cl_window_axis axes[TV_CL_SPATIAL_RANK];
  int taps;
} tv_cl_window;

// Where an image's pixels and channels lie. For a matrix, the rows are the pixels.
typedef struct tv_cl_image {
  int batch;
  int spatial[TV_CL_SPATIAL_RANK];
  int channel;
} tv_cl_image;

typedef struct tv_cl_copy_arguments {
  tv_cl_space space;  // The target, and the source.
  int target_size;    // Of an element, in bytes. Two that differ are a half and a float.
  int source_size;
} tv_cl_copy_arguments;

typedef struct tv_cl_product_arguments {
  tv_cl_space stack;  // Of independent products: Y, A, B, the bias and the residual.
  tv_cl_window window;
  int rows;
  int columns;
  int depth;  // For each tap.
  tv_cl_image a;
  tv_cl_image residual;
  tv_cl_image y;
  int b_depth_stride;  // B's columns are adjacent.
  int b_tap_stride;
  tv_cl_epilogue epilogue;
} tv_cl_product_arguments;

typedef struct tv_cl_window_arguments {
  tv_cl_window window;
  int count;
  int channels;    // Of the output, where they are adjacent.
  int multiplier;  // Output channels for each input channel.
  int counts_padding;
  tv_cl_image x;
  tv_cl_image residual;
  tv_cl_epilogue epilogue;
} tv_cl_window_arguments;

// Both spaces have Y, X, the scale and the bias.
typedef struct tv_cl_rows_arguments {
  tv_cl_space rows;
  tv_cl_space row;
  int lanes;           // Work-items that share a row: a power of two.
  int lanes_adjacent;  // Or else neighbouring work-items have neighbouring rows.
  float epsilon;
} tv_cl_rows_arguments;

// An axis with a table has `taps` coordinates for each position and, if it blends, then as many weights. A
// negative coordinate is outside the input.
typedef struct tv_cl_resample_arguments {
  tv_cl_space space;           // The output's sizes, and the strides of X.
  int tables[TV_CL_MAX_RANK];  // Where each starts, or -1.
  int taps[TV_CL_MAX_RANK];
  int tap_product;
  int fill[2];  // The bytes of what lies outside.
} tv_cl_resample_arguments;

typedef struct tv_cl_matrix {
  int row;
  int column;
} tv_cl_matrix;

typedef struct tv_cl_attention_arguments {
  tv_cl_space stack;  // Y, Q, K, V and the masks. Its last axis is the heads, which K and V find themselves.
  tv_cl_matrix matrices[TV_CL_MAX_OPERANDS];
  int head_strides[2];  // Of K and V, as are the next.
  int head_shares[2];   // How many heads of Q share one.
  int queries;
  int keys;
  int depth;
  int value_depth;
  int mask_lengths[TV_CL_MAX_MASKS];  // Later keys are masked out.
  float mask_fills[TV_CL_MAX_MASKS];
  float scale;
  float softcap;
  int causal;
} tv_cl_attention_arguments;

typedef struct tv_cl_lstm_arguments {
  int steps;
  int batch;
  int inputs;
  int hidden;
  int directions;
  int reverse;  // Whether the last direction is backwards.
} tv_cl_lstm_arguments;

#endif
