// What attend.c shares with attend_rows.c.
#pragma once

#include "cpu/kernels/attend.h"
#include "cpu/kernels/gemm.h"
#include "cpu/micro/attention.h"

// Some queries of one head, counted as for tv_attention_offset.
tv_attention_head tv_attention_describe(const tv_attention *attention, int64_t head, int64_t first,
                                        int64_t end);
// How many runs of heads there are that read the same keys and the same values.
int64_t tv_attention_shared_heads(const tv_attention *attention);

void tv_attend_rows_resize(tv_resize *resize, const tv_attention *attention);
void tv_attend_rows(const tv_call *call, const tv_attention *attention);
