// Reads tokens into slots: a prompt in chunks, and single tokens in batches of the sequences that can share a
// run.
#include <inttypes.h>

#include "api/invocation.h"
#include "generate/decoder_parts.h"

// One slot's part in a call.
typedef struct entry {
  tv_sequence_slot *slot;
  const int32_t *tokens;
  float *logits;
  bool is_done;
  // The slot as it was. Pages need no undoing, since what lies past a length does not count.
  int64_t length;
  tv_state *state;
  tv_fixed_inputs *fixed;
} entry;

typedef struct read_job {
  tv_decoder *decoder;
  entry *entries;
  size_t count;
  int64_t each;
  tv_invocation call;
  // The batch at hand.
  entry **members;
  size_t member_count;
  tv_paged_sequence *sequences;
  int32_t *tokens;
} read_job;

void tv_decoder_drop_stack(tv_decoder *decoder) {
  while (decoder->stacked_parts.count > 0) {
    tv_fixed_inputs_release(decoder->stacked_parts.items[--decoder->stacked_parts.count]);
  }
  tv_fixed_inputs_release(decoder->stacked);
  decoder->stacked = NULL;
}

static tv_status stack_input(const read_job *job, size_t place, tv_tensor *out_stack) {
  tv_tensor shape = job->members[0]->slot->fixed->items[place];
  const size_t bytes = tv_tensor_bytes(&shape);
  shape.dims[0] = (int64_t)job->member_count;
  TV_TRY(tv_tensor_init(out_stack, shape.dtype, shape.rank, shape.dims));
  TV_TRY(tv_tensor_allocate(out_stack, NULL));
  for (size_t index = 0; index < job->member_count; index++) {
    memcpy((char *)out_stack->data + index * bytes, job->members[index]->slot->fixed->items[place].data,
           bytes);
  }
  return TV_OK;
}

static tv_status stack_anew(const read_job *job) {
  tv_decoder *decoder = job->decoder;
  TV_TRY(tv_fixed_inputs_create(decoder->fixed_count, NULL, &decoder->stacked));
  for (size_t index = 0; index < tolva_model_input_count(decoder->model); index++) {
    const bool is_given = job->members[0]->slot->fixed->items[index].data != NULL;
    TV_TRY(is_given ? stack_input(job, index, &decoder->stacked->items[index]) : TV_OK);
  }
  for (size_t index = 0; index < job->member_count; index++) {
    TV_TRY(TV_ARRAY_PUSH(&decoder->stacked_parts, job->members[index]->slot->fixed));
    tv_fixed_inputs_retain(job->members[index]->slot->fixed);
  }
  return TV_OK;
}

static tv_status stack_inputs(const read_job *job) {
  tv_decoder *decoder = job->decoder;
  bool is_same = decoder->stacked_parts.count == job->member_count;
  for (size_t index = 0; is_same && index < job->member_count; index++) {
    is_same = decoder->stacked_parts.items[index] == job->members[index]->slot->fixed;
  }
  if (is_same) {
    return TV_OK;
  }
  tv_decoder_drop_stack(decoder);
  tv_status status = stack_anew(job);
  if (status) {
    tv_decoder_drop_stack(decoder);
  }
  return status;
}

static tv_status take_logits(const read_job *job, const tv_tensor *logits) {
  const int64_t vocabulary = job->decoder->vocabulary;
  const int64_t each = tv_tensor_count(logits) / (int64_t)job->member_count;
  if (!tv_api_has_numbers(logits) || logits->rank < 2 || logits->dims[0] != (int64_t)job->member_count ||
      logits->dims[logits->rank - 1] != vocabulary || each == 0) {
    return tv_fail(TV_SHAPE_ERROR, "the logits are %s, for %zu sequences and a vocabulary of %" PRId64,
                   tv_tensor_phrase(logits).text, job->member_count, vocabulary);
  }
  for (size_t index = 0; index < job->member_count; index++) {
    const size_t last = (size_t)((int64_t)(index + 1) * each - vocabulary) * tv_dtype_size(logits->dtype);
    tv_dtype_convert(vocabulary, logits->dtype, (char *)logits->data + last, 1, TV_FLOAT32,
                     job->members[index]->logits, 1);
  }
  return TV_OK;
}

// Sorts the first run's results by the inputs that the main decoder takes them as.
static tv_status gather_pasts(const tv_decoder *decoder, const tv_tensor *outputs, tv_sequence_slot *slot) {
  tv_fixed_inputs *fixed = NULL;
  TV_TRY(tv_fixed_inputs_create(decoder->fixed_count, slot->fixed, &fixed));
  tv_fixed_inputs_release(slot->fixed);
  slot->fixed = fixed;
  const tolva_model *opening = decoder->opening.model;
  for (size_t index = 0; index < tolva_model_output_count(opening); index++) {
    const tolva_port *past = tv_usual_past(decoder->model, opening->outputs[index].name);
    if (past && tv_api_has_numbers(&outputs[index])) {
      tv_tensor_release(&fixed->items[past->index]);
      TV_TRY(tv_tensor_keep(&outputs[index], NULL, &fixed->items[past->index]));
    }
  }
  for (size_t pair = 0; pair < decoder->pairing->count; pair++) {
    const tv_tensor *past = &fixed->items[decoder->pairing->links[pair].input];
    if (!past->data || past->dtype != decoder->pairing->pairs[pair].dtype) {
      return tv_fail(TV_MODEL_ERROR, "the first decoder gives nothing for input '%s' of the second",
                     decoder->pairing->pairs[pair].names.input);
    }
  }
  return TV_OK;
}

static tv_status move_pasts_to_state(const tv_decoder *decoder, tv_sequence_slot *slot) {
  tv_state *state = NULL;
  TV_TRY(tv_state_share(decoder->pairing->blank, &state));
  for (size_t pair = 0; pair < state->count; pair++) {
    tv_tensor *past = &slot->fixed->items[decoder->pairing->links[pair].input];
    state->items[pair].value = *past;
    *past = (tv_tensor){0};
  }
  tv_state_release(slot->state);
  slot->state = state;
  return TV_OK;
}

static tv_status move_pasts_to_pages(tv_decoder *decoder, int64_t length, tv_sequence_slot *slot) {
  TV_TRY(tv_slot_make_room(slot, &decoder->store, length));
  for (size_t index = 0; index < decoder->layer_count; index++) {
    const tv_layer_inputs *inputs = &decoder->layer_inputs[index];
    tv_tensor *keys = &slot->fixed->items[inputs->keys];
    tv_tensor *values = &slot->fixed->items[inputs->values];
    TV_TRY(tv_slot_store(slot, &decoder->store.layers[inputs->layer], length, keys, values));
    tv_tensor_release(keys);
    tv_tensor_release(values);
  }
  return TV_OK;
}

static tv_status run_into(read_job *job, const tv_reader *reader, const tv_reading *reading,
                          tv_tensor *outputs) {
  tv_sequence_slot *slot = job->members[0]->slot;
  tv_state *next = NULL;
  TV_TRY(tv_reader_run(reader, reading, &job->call.session.run, outputs, &next));
  if (next) {
    tv_state_release(slot->state);
    slot->state = next;
  }
  TV_TRY(take_logits(job, &outputs[reader->logits]));
  if (reader == &job->decoder->opening) {
    TV_TRY(gather_pasts(job->decoder, outputs, slot));
    TV_TRY(slot->state ? move_pasts_to_state(job->decoder, slot)
                       : move_pasts_to_pages(job->decoder, reading->batch.fresh, slot));
  }
  return TV_OK;
}

// Each member reads so many more of its tokens.
static tv_status run_members(read_job *job, const tv_reader *reader, int64_t fresh) {
  tv_decoder *decoder = job->decoder;
  const tv_sequence_slot *first = job->members[0]->slot;
  const bool is_main = reader == &decoder->main;
  tv_reading reading = {
      {decoder->store.layers, job->sequences, .count = (int64_t)job->member_count, .fresh = fresh},
      .tokens = job->tokens,
      .state = is_main ? first->state : NULL};
  for (size_t index = 0; index < job->member_count; index++) {
    const entry *member = job->members[index];
    TV_TRY(is_main && !first->state ? tv_slot_make_room(member->slot, &decoder->store, fresh) : TV_OK);
    job->sequences[index] = (tv_paged_sequence){member->slot->length, member->slot->addresses};
    reading.batch.longest = tv_max(reading.batch.longest, member->slot->length);
    memcpy(job->tokens + (int64_t)index * fresh, member->tokens + (member->slot->length - member->length),
           (size_t)fresh * sizeof *job->tokens);
  }
  TV_TRY(job->member_count > 1 ? stack_inputs(job) : TV_OK);
  reading.fixed = (job->member_count > 1 ? decoder->stacked : first->fixed)->items;
  const size_t count = reader->variant->graph->outputs.count;
  tv_tensor *outputs = tv_allocate(count, sizeof *outputs);
  tv_status status = outputs ? run_into(job, reader, &reading, outputs) : tv_out_of_memory();
  for (size_t index = 0; outputs && index < count; index++) {
    tv_tensor_release(&outputs[index]);
  }
  tv_free(outputs);
  for (size_t index = 0; index < job->member_count; index++) {
    job->members[index]->slot->length += fresh;
  }
  return status;
}

// Nothing is padded, so their fixed inputs must have the same shapes.
static bool can_share_run(const tv_decoder *decoder, const tv_sequence_slot *a, const tv_sequence_slot *b) {
  bool can = decoder->batches && (decoder->liberties.pads || a->length == b->length);
  for (size_t index = 0; can && index < tolva_model_input_count(decoder->model); index++) {
    const tv_tensor *own = &a->fixed->items[index];
    const tv_tensor *other = &b->fixed->items[index];
    can = !own->data == !other->data &&
          (!own->data || (own->rank > 0 && own->dims[0] == 1 && own->dtype == other->dtype &&
                          tv_tensor_same_shape(own, other)));
  }
  return can;
}

// The entry, and the later ones that can join it.
static void gather_members(read_job *job, entry *first) {
  job->members[0] = first;
  job->member_count = 1;
  for (entry *other = first + 1; job->each == 1 && other < job->entries + job->count; other++) {
    if (!other->is_done && can_share_run(job->decoder, first->slot, other->slot)) {
      other->is_done = true;
      job->members[job->member_count++] = other;
    }
  }
}

static tv_status read_onwards(void *context) {
  read_job *job = context;
  for (entry *first = job->entries; first < job->entries + job->count; first++) {
    if (first->is_done) {
      continue;
    }
    gather_members(job, first);
    for (int64_t left = job->each; left > 0; left -= job->decoder->chunk) {
      TV_TRY(run_members(job, &job->decoder->main, tv_min(left, job->decoder->chunk)));
    }
  }
  return TV_OK;
}

static tv_status read_openings(void *context) {
  read_job *job = context;
  for (entry *each = job->entries; each < job->entries + job->count; each++) {
    if (each->length == 0) {
      each->is_done = true;
      job->members[0] = each;
      job->member_count = 1;
      TV_TRY(run_members(job, &job->decoder->opening, job->each));
    }
  }
  return TV_OK;
}

// On the reader's own threads and memory.
static tv_status compute(read_job *job, const tv_reader *reader, const tolva_run_options *options,
                         tv_work work) {
  tv_status status = tv_invocation_begin(&job->call, reader->model, options);
  job->call.variant = tv_variant_retain(reader->variant);
  return tv_invocation_end(&job->call, status ? status : tv_invocation_compute(&job->call, work, job));
}

static void undo(entry *changed) {
  const entry now = {.state = changed->slot->state, .fixed = changed->slot->fixed};
  changed->slot->length = changed->length;
  changed->slot->state = changed->state;
  changed->slot->fixed = changed->fixed;
  *changed = now;
}

static tv_status read_all(read_job *job, tv_sequence_slot *const *slots, const int32_t *tokens,
                          const tolva_run_options *options, float *logits) {
  const tv_decoder *decoder = job->decoder;
  bool opens = false;
  for (size_t index = 0; index < job->count; index++) {
    tv_sequence_slot *slot = slots[index];
    job->entries[index] = (entry){.slot = slot,
                                  .tokens = tokens + (int64_t)index * job->each,
                                  .logits = logits + (int64_t)index * decoder->vocabulary,
                                  .length = slot->length,
                                  .state = slot->state ? tv_state_retain(slot->state) : NULL,
                                  .fixed = tv_fixed_inputs_retain(slot->fixed)};
    opens |= slot->length == 0 && decoder->opening.variant;
  }
  tv_status status = opens ? compute(job, &decoder->opening, options, read_openings) : TV_OK;
  status = status ? status : compute(job, &decoder->main, options, read_onwards);
  for (entry *each = job->entries; each < job->entries + job->count; each++) {
    if (status) {
      undo(each);
    }
    tv_state_release(each->state);
    tv_fixed_inputs_release(each->fixed);
  }
  return status;
}

tv_status tv_decoder_read_chunks(tv_decoder *decoder, tv_sequence_slot *const *slots, size_t count,
                                 const int32_t *tokens, int64_t each, const tolva_run_options *options,
                                 float *out_logits) {
  tv_region region = {0};
  read_job job = {.decoder = decoder,
                  .entries = TV_REGION_NEW(&region, entry, count),
                  .count = count,
                  .each = each,
                  .members = TV_REGION_NEW(&region, entry *, count),
                  .sequences = TV_REGION_NEW(&region, tv_paged_sequence, count),
                  .tokens = TV_REGION_NEW(&region, int32_t, tv_max((int64_t)count, each))};
  tv_status status = job.entries && job.members && job.sequences && job.tokens
                         ? read_all(&job, slots, tokens, options, out_logits)
                         : tv_out_of_memory();
  tv_region_free(&region);
  return status;
}

tv_status tv_decoder_read(tv_decoder *decoder, tv_sequence_slot *const *slots, size_t count,
                          const int32_t *tokens, int64_t each, const tolva_run_options *options,
                          float *out_logits) {
  TV_TRY(each > decoder->chunk ? tv_decoder_settle_splitting(decoder, slots[0]) : TV_OK);
  return tv_decoder_read_chunks(decoder, slots, count, tokens, each, options, out_logits);
}
