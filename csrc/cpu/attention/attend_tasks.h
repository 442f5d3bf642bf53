// What attend.c shares with the other attend_*.c.
#pragma once

#include "cpu/attention/attend.h"
#include "cpu/gemm/gemm.h"
#include "cpu/micro/attention.h"

// Where a row of one head starts in an operand.
void *tv_attention_address(const tv_attention *attention, const tv_tensor *tensor, int64_t head, int64_t row);
// Some queries of one head, counted as for tv_attention_offset.
tv_attention_head tv_attention_describe(const tv_attention *attention, int64_t head, int64_t first,
                                        int64_t end);
// Leaves only some of the head's queries.
void tv_attention_take_queries(const tv_attention *attention, tv_attention_head *head, tv_span queries);
// The microkernels read queries, and write results, in float32. Where those are of 16 bits, the first of
// these points the head at `room` instead, and the second then stores its results.
void tv_attention_stage(const tv_attention *attention, tv_attention_head *head, float *room);
void tv_attention_deliver(const tv_attention *attention, const tv_attention_head *head, int64_t index,
                          int64_t first);
// The room for so many queries.
size_t tv_attention_room_bytes(const tv_attention *attention, int64_t queries);
bool tv_attention_has_narrow_cache(const tv_attention *attention);
// How many runs of heads there are that read the same keys and the same values.
int64_t tv_attention_shared_heads(const tv_attention *attention);

// A thread's scratch memory.
size_t tv_attend_plain_bytes(const tv_attention *attention);

void tv_attend_panels_resize(tv_resize *resize, const tv_attention *attention);
void tv_attend_panels(const tv_call *call, const tv_attention *attention);

void tv_attend_rows_resize(tv_resize *resize, const tv_attention *attention);
void tv_attend_rows(const tv_call *call, const tv_attention *attention);
