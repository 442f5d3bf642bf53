// DequantizePacked. Its input is nearly always a weight, so it runs once, while the model is built.
#include "cpu/common/family.h"
#include "tensor/block_format.h"

enum { ELEMENT_COST = 8 };

static const tv_block_format *format_of(const tv_call *call) {
  return tv_block_format_find(tv_node_text(call->node, "format"));
}

static void decode_blocks(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const tv_block_format *format = format_of(call);
  for (int64_t block = begin; block < end; block++) {
    const uint8_t *bytes = (const uint8_t *)call->inputs[0]->data + block * format->bytes;
    float *y = (float *)call->outputs[0]->data + block * format->elements;
    for (int index = 0; index < format->elements; index++) {
      y[index] = format->decode(bytes, index);
    }
  }
}

static tv_status run_dequantize(const tv_call *call) {
  const tv_block_format *format = format_of(call);
  tv_parallel_range(call->team, call->inputs[0]->dims[0] / format->bytes, ELEMENT_COST * format->elements,
                    decode_blocks, (void *)call);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "DequantizePacked", .floats_as = TV_FLOAT32, .run = run_dequantize}};

TV_DEFINE_KERNELS(dequantize_packed, kernels);
