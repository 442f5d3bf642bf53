// The loop: replies join while there is room, all their beams read a token in one run, each reply chooses its
// next, and those that are done leave.
#include "base/checked.h"
#include "generate/generator.h"
#include "generate/watch.h"

typedef struct runner {
  tolva_reply *reply;
  int64_t tokens_left;
} runner;

typedef struct loop {
  tolva_generator *generator;
  tolva_reply *const *replies;
  size_t reply_count;
  int64_t tokens;  // For each reply.
  tv_watch watch;

  size_t joined;  // So many of the replies are running, or have left.
  runner *running;
  size_t running_count;
  int64_t width;  // The beams that those have asked for.

  // The next run, with a row for each beam.
  tv_sequence_slot **slots;
  int32_t *last_tokens;
  float **targets;
  size_t rows;
} loop;

static size_t row_bytes(const tolva_generator *generator) {
  return (size_t)generator->vocabulary * sizeof(float);
}

static tv_status read_prompt(loop *call, tolva_reply *reply) {
  const tv_beam *beam = &reply->beams[0];
  if (tv_beam_unread(beam) > 0) {
    const tv_watched_read reading = {.slots = &beam->slot,
                                     .count = 1,
                                     .tokens = beam->tokens.items + tv_beam_read(beam),
                                     .each = tv_beam_unread(beam),
                                     .is_prompt = true,
                                     .out_logits = reply->logits};
    TV_TRY(tv_watch_read(&call->watch, call->generator->decoder, &reading));
  }
  if (reply->prompt_logits || reply->request.input_count > 0) {
    return TV_OK;
  }
  reply->prompt_logits = tv_allocate_aligned(row_bytes(call->generator));
  if (!reply->prompt_logits) {
    return tv_out_of_memory();
  }
  memcpy(reply->prompt_logits, reply->logits, row_bytes(call->generator));
  return TV_OK;
}

// A prompt is read as its reply joins, so that the next one can start from it.
static tv_status admit(loop *call) {
  for (; call->joined < call->reply_count; call->joined++) {
    tolva_reply *reply = call->replies[call->joined];
    if (reply->finish) {
      continue;
    }
    if (call->width > 0 && call->width + reply->request.beams > call->generator->max_sequences) {
      break;
    }
    TV_TRY(tv_reply_start(reply));
    TV_TRY(reply->length == 0 ? read_prompt(call, reply) : TV_OK);
    call->running[call->running_count++] = (runner){reply, call->tokens};
    call->width += reply->request.beams;
  }
  return TV_OK;
}

static tv_status reserve_batch(tolva_generator *generator, size_t rows) {
  if (rows > generator->batch_rows) {
    tv_free(generator->batch_logits);
    generator->batch_logits = tv_allocate_aligned(rows * row_bytes(generator));
    generator->batch_rows = generator->batch_logits ? rows : 0;
  }
  return generator->batch_logits ? TV_OK : tv_out_of_memory();
}

static tv_status run_rows(loop *call) {
  tolva_generator *generator = call->generator;
  const size_t rows = call->rows;
  call->rows = 0;
  TV_TRY(rows > 1 ? reserve_batch(generator, rows) : TV_OK);
  const tv_watched_read reading = {.slots = call->slots,
                                   .count = rows,
                                   .tokens = call->last_tokens,
                                   .each = 1,
                                   .out_logits = rows > 1 ? generator->batch_logits : call->targets[0]};
  tv_sequence_slot *const first = call->slots[0];
  const int64_t length = tv_slot_length(first);
  tv_status status = tv_watch_read(&call->watch, generator->decoder, &reading);
  // The profiler may fail after the slots have read.
  for (size_t row = 0; rows > 1 && tv_slot_length(first) > length && row < rows; row++) {
    memcpy(call->targets[row], generator->batch_logits + row * (size_t)generator->vocabulary,
           row_bytes(generator));
  }
  return status;
}

// That is one run, unless a single reply has more beams than fit.
static tv_status read_last_tokens(loop *call) {
  const tolva_generator *generator = call->generator;
  for (size_t index = 0; index < call->running_count; index++) {
    const tolva_reply *reply = call->running[index].reply;
    for (size_t place = 0; place < reply->beam_count; place++) {
      const tv_beam *beam = &reply->beams[place];
      if (tv_beam_unread(beam) == 0) {
        continue;
      }
      call->slots[call->rows] = beam->slot;
      call->last_tokens[call->rows] = beam->tokens.items[beam->tokens.count - 1];
      call->targets[call->rows++] = reply->logits + place * (size_t)generator->vocabulary;
      TV_TRY((int64_t)call->rows == generator->max_sequences ? run_rows(call) : TV_OK);
    }
  }
  return call->rows > 0 ? run_rows(call) : TV_OK;
}

static tv_status choose_tokens(loop *call) {
  size_t staying = 0;
  for (size_t index = 0; index < call->running_count; index++) {
    runner next = call->running[index];
    tolva_reply *reply = next.reply;
    TV_TRY(reply->request.beams > 1 ? tv_search_step(reply) : tv_choose_token(reply));
    if (reply->finish) {
      tv_reply_retire(reply);
    }
    if (reply->finish || --next.tokens_left == 0) {
      call->width -= reply->request.beams;
    } else {
      call->running[staying++] = next;
    }
  }
  call->running_count = staying;
  return TV_OK;
}

static tv_status run_loop(void *context) {
  loop *call = context;
  while (call->joined < call->reply_count || call->running_count > 0) {
    TV_TRY(tv_watch_check(&call->watch));
    TV_TRY(admit(call));
    TV_TRY(read_last_tokens(call));
    TV_TRY(choose_tokens(call));
  }
  return TV_OK;
}

static tv_status mark_replies(const loop *call, size_t *out_marked) {
  for (size_t index = 0; index < call->reply_count; *out_marked = ++index) {
    tolva_reply *reply = call->replies[index];
    if (!reply) {
      return tv_api_null(tv_phrase_format("replies[%zu]", index).text);
    }
    if (reply->generator != call->generator || reply->is_listed) {
      return tv_fail(
          TV_INPUT_ERROR, "reply %zu %s", index,
          reply->generator != call->generator ? "belongs to another generator" : "is listed twice");
    }
    reply->is_listed = true;
  }
  return TV_OK;
}

static tv_status check_replies(const loop *call) {
  size_t marked = 0;
  tv_status status = mark_replies(call, &marked);
  while (marked > 0) {
    call->replies[--marked]->is_listed = false;
  }
  return status;
}

static tv_status advance(loop *call, tv_region *region) {
  TV_TRY(check_replies(call));
  int64_t beams = 0;
  for (size_t index = 0; index < call->reply_count; index++) {
    beams += call->replies[index]->request.beams;
  }
  const int64_t rows = tv_min(beams, call->generator->max_sequences);
  call->running = TV_REGION_NEW(region, runner, rows);
  call->slots = TV_REGION_NEW(region, tv_sequence_slot *, rows);
  call->last_tokens = TV_REGION_NEW(region, int32_t, rows);
  call->targets = TV_REGION_NEW(region, float *, rows);
  if (!call->running || !call->slots || !call->last_tokens || !call->targets) {
    return tv_out_of_memory();
  }
  return tv_on_large_stack(run_loop, call);
}

tv_status tv_generator_advance(tolva_generator *generator, tolva_reply *const *replies, size_t reply_count,
                               int64_t tokens, const tolva_run_options *options, tv_profiler *profiler) {
  TV_REQUIRE_LIST(replies, reply_count);
  if (tokens < 0) {
    return tv_fail(TV_INPUT_ERROR, "replies cannot advance by %lld tokens", (long long)tokens);
  }
  TV_TRY(tv_generator_take(generator));
  _Alignas(16) char buffer[1024];
  tv_region region = tv_region_over(buffer, sizeof buffer);
  loop call = {generator, replies, reply_count, .tokens = tokens > 0 ? tokens : INT64_MAX};
  tv_status status = tv_watch_begin(&call.watch, generator->model, options, profiler);
  status = status ? status : advance(&call, &region);
  if (status && tv_status_code(status) == TV_LIMIT_ERROR) {
    tv_prefixes_forget(generator);  // Their memory may be what another attempt needs.
  }
  tv_region_free(&region);
  tv_generator_give_back(generator);
  return status;
}

tolva_error *tolva_generator_advance(tolva_generator *generator, tolva_reply *const *replies,
                                     size_t reply_count, int64_t tokens, const tolva_run_options *options) {
  return tv_generator_advance(generator, replies, reply_count, tokens, options, NULL);
}
