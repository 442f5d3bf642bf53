// Whether a token's keys depend on the tokens after it, as in a prefix language model. No graph tells what
// its masks will hold, so unless attention is causal by its attributes, the model is tried: it reads two
// texts that differ in their second token, forgets that token, and must then go on alike.
#include <math.h>

#include "generate/decoder_parts.h"

// A causal model gives the same bits, unless it rounds all of a run's tokens together.
static const double MOST_RELATIVE_CHANGE = 1e-3;

// Leaves the logits as they are if the model cannot go back.
static tv_status go_on_after(tv_decoder *decoder, tv_fixed_inputs *fixed, int32_t forgotten, float *scratch,
                             float *out_logits) {
  const int32_t ordinary = (int32_t)(decoder->vocabulary / 2);  // Special tokens lie at either end.
  tv_sequence_slot *slot = NULL;
  tv_sequence_slot *shorter = NULL;
  TV_TRY(tv_slot_create(decoder, NULL, NULL, 0, &slot));
  tv_fixed_inputs_release(slot->fixed);
  slot->fixed = tv_fixed_inputs_retain(fixed);
  tv_status status =
      tv_decoder_read_chunks(decoder, &slot, 1, (int32_t[]){ordinary, forgotten}, 2, NULL, scratch);
  status = status ? status : tv_slot_fork(slot, 1, &shorter);
  if (shorter) {
    status = tv_decoder_read_chunks(decoder, &shorter, 1, &ordinary, 1, NULL, out_logits);
  }
  tv_slot_release(shorter);
  tv_slot_release(slot);
  return status;
}

static bool differ(const float *a, const float *b, int64_t count) {
  double change = 0;
  double size = 0;
  for (int64_t index = 0; index < count; index++) {
    if (isfinite(a[index] - b[index])) {
      change += ((double)a[index] - b[index]) * ((double)a[index] - b[index]);
      size += (double)a[index] * a[index];
    }
  }
  return change > size * MOST_RELATIVE_CHANGE * MOST_RELATIVE_CHANGE;
}

tv_status tv_decoder_settle_splitting(tv_decoder *decoder, const tv_sequence_slot *like) {
  if (!decoder->needs_trial) {
    return TV_OK;
  }
  const int64_t count = decoder->vocabulary;
  float *logits = tv_allocate(3 * (size_t)count, sizeof *logits);
  if (!logits) {
    return tv_out_of_memory();
  }
  const int64_t chunk = decoder->chunk;
  decoder->chunk = INT64_MAX;
  tv_status status = go_on_after(decoder, like->fixed, (int32_t)(count / 3), logits, logits + count);
  status = status ? status
                  : go_on_after(decoder, like->fixed, (int32_t)(count / 3 * 2), logits, logits + 2 * count);
  decoder->needs_trial = status != TV_OK;
  decoder->liberties.splits = status || !differ(logits + count, logits + 2 * count, count);
  decoder->chunk = decoder->liberties.splits ? chunk : INT64_MAX;
  tv_free(logits);
  return status;
}
