#include "generate/beam.h"

static void *copy_items(const void *items, size_t count, size_t capacity, size_t size) {
  void *copy = tv_reallocate(NULL, capacity, size);
  return copy && count > 0 ? memcpy(copy, items, count * size) : copy;
}

tv_status tv_beam_copy(const tv_beam *beam, tv_beam *out_copy) {
  const size_t tokens = beam->tokens.count;
  const size_t logprobs = beam->logprobs.count;
  *out_copy = (tv_beam){
      .tokens = {copy_items(beam->tokens.items, tokens, tokens + 1, sizeof(int32_t)), tokens, tokens + 1},
      .logprobs = {copy_items(beam->logprobs.items, logprobs, logprobs, sizeof(tolva_logprob)), logprobs,
                   logprobs},
      .score = beam->score};
  return out_copy->tokens.items && out_copy->logprobs.items ? TV_OK : tv_out_of_memory();
}

void tv_beam_free(tv_beam *beam) {
  if (beam->slot) {
    tv_slot_release(beam->slot);
  }
  tv_free(beam->tokens.items);
  tv_free(beam->logprobs.items);
  *beam = (tv_beam){0};
}
