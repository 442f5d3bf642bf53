// What a new prompt need not read, because another reply has: one that is under way, or one of the last few.
#include "base/checked.h"
#include "generate/generator.h"

// The newest prefix is kept whatever its length. The older ones go once they have more tokens than this in
// all.
enum { MOST_OLDER_TOKENS = 8192 };

// How many of the first `count` tokens the beam has read.
static int64_t shared_length(const tv_beam *beam, const int32_t *tokens, int64_t count) {
  const int64_t most = tv_min(tv_beam_read(beam), count);
  int64_t length = 0;
  while (length < most && beam->tokens.items[length] == tokens[length]) {
    length++;
  }
  return length;
}

static void drop(tolva_generator *generator, size_t index) {
  tv_prefix *prefix = &generator->prefixes[index];
  tv_beam_free(&prefix->beam);
  tv_free(prefix->prompt_logits);
  memmove(prefix, prefix + 1, (--generator->prefix_count - index) * sizeof *prefix);
}

void tv_prefixes_forget(tolva_generator *generator) {
  while (generator->prefix_count > 0) {
    drop(generator, generator->prefix_count - 1);
  }
}

// It borrows all that it has.
static tv_prefix prefix_of(const tolva_reply *reply) {
  return (tv_prefix){reply->beams[0], (int64_t)reply->request.prompt.count, reply->prompt_logits};
}

void tv_prefix_keep(tolva_reply *reply) {
  tolva_generator *generator = reply->generator;
  const tv_prefix newest = prefix_of(reply);
  const int64_t length = tv_beam_read(&newest.beam);
  if (reply->request.input_count > 0 || length == 0 || !tv_decoder_shares_prefixes(generator->decoder)) {
    return;
  }
  size_t older_count = 0;
  int64_t older_tokens = 0;
  for (size_t index = generator->prefix_count; index-- > 0;) {
    const tv_beam *older = &generator->prefixes[index].beam;
    const int64_t read = tv_beam_read(older);
    if (shared_length(older, newest.beam.tokens.items, length) == read ||
        older_count + 1 == TV_MOST_PREFIXES || older_tokens + read > MOST_OLDER_TOKENS) {
      drop(generator, index);
    } else {
      older_count++;
      older_tokens += read;
    }
  }
  generator->prefixes[generator->prefix_count++] = newest;
  reply->beams[0] = (tv_beam){0};
  reply->prompt_logits = NULL;
}

// The sources are the kept prefixes, and then the replies that are under way.
static tv_prefix source_at(const tolva_generator *generator, size_t index) {
  if (index < generator->prefix_count) {
    return generator->prefixes[index];
  }
  const tolva_reply *reply = generator->started.items[index - generator->prefix_count];
  return reply->request.input_count == 0 ? prefix_of(reply) : (tv_prefix){0};
}

// The prompt's last token has to be read for its logits, unless the source has those.
static int64_t usable_length(const tv_prefix *source, const tv_beam *prompt) {
  const int64_t count = (int64_t)prompt->tokens.count;
  const bool has_logits = source->prompt_logits && source->prompt_length == count;
  return shared_length(&source->beam, prompt->tokens.items, has_logits ? count : count - 1);
}

static tv_status reuse(tolva_reply *reply, size_t index, int64_t length) {
  tolva_generator *generator = reply->generator;
  const tv_prefix source = source_at(generator, index);
  tv_beam *beam = &reply->beams[0];
  TV_TRY(tv_decoder_settle_splitting(generator->decoder, source.beam.slot));
  if (!tv_decoder_shares_prefixes(generator->decoder)) {
    return TV_OK;
  }
  if (source.prompt_logits && length == (int64_t)beam->tokens.count) {
    memcpy(reply->logits, source.prompt_logits, (size_t)generator->vocabulary * sizeof(float));
  }
  if (index >= generator->prefix_count || length < tv_beam_read(&source.beam)) {
    return tv_slot_fork(source.beam.slot, length, &beam->slot);
  }
  // The reply will have all that this prefix has, as a chat's next turn does.
  beam->slot = source.beam.slot;
  generator->prefixes[index].beam.slot = NULL;
  drop(generator, index);
  return TV_OK;
}

tv_status tv_prefix_reuse(tolva_reply *reply) {
  const tolva_generator *generator = reply->generator;
  if (!tv_decoder_shares_prefixes(generator->decoder)) {
    return TV_OK;
  }
  const tv_beam *beam = &reply->beams[0];
  const size_t count = generator->prefix_count + generator->started.count;
  int64_t *lengths = tv_allocate(count, sizeof *lengths);
  if (!lengths) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < count; index++) {
    const tv_prefix source = source_at(generator, index);
    lengths[index] = usable_length(&source, beam);
  }
  // A model may be unable to go back as far as the best source would need.
  tv_status status = TV_OK;
  while (!status && !beam->slot) {
    size_t best = 0;
    for (size_t index = 1; index < count; index++) {
      best = lengths[index] > lengths[best] ? index : best;
    }
    if (lengths[best] == 0) {
      break;
    }
    status = reuse(reply, best, lengths[best]);
    lengths[best] = 0;
  }
  tv_free(lengths);
  return status;
}
