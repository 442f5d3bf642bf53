// Generators and replies, as an application uses them.
#include <pthread.h>

#include "api/language_model.h"

static tolva_generator *open_generator(bool turned, const tolva_generator_options *options) {
  tolva_model *model = load(NULL, language_model_file(turned), NULL);
  tolva_generator *generator = NULL;
  SUCCEEDS(tolva_generator_create(model, options, &generator));
  tolva_model_release(model);
  return generator;
}

static tolva_reply *start(tolva_generator *generator, const tolva_request *request) {
  tolva_reply *reply = NULL;
  SUCCEEDS(tolva_reply_create(generator, request, &reply));
  return reply;
}

#define START(generator, ...) start((generator), SIZED(tolva_request, __VA_ARGS__))

static void test_replies_advance_together_and_outlive_their_generator(void) {
  tolva_generator *generator =
      open_generator(false, SIZED(tolva_generator_options, .max_sequences = 2, .context_length = 6));
  CHECK_EQUAL(tolva_generator_vocabulary(generator), VOCABULARY);
  tolva_reply *replies[] = {START(generator, .prompt = TOKENS(1)),
                            START(generator, .prompt = TOKENS(1, 2), .end_tokens = TOKENS(6)),
                            START(generator, .prompt = TOKENS(5), .beams = 3, .max_tokens = 3)};
  SUCCEEDS(tolva_generator_advance(generator, replies, 3, 1, NULL));
  SAYS(replies[0], 1);
  SAYS(replies[1], 3);
  CHECK_EQUAL(tolva_reply_tokens(replies[2]).count, 0);
  CHECK_EQUAL(tolva_reply_finish(replies[0]), TOLVA_UNFINISHED);
  SUCCEEDS(tolva_generator_advance(generator, replies, 3, 0, NULL));
  tolva_generator_release(generator);
  SAYS(replies[0], 1, 2, 4, 1, 2);
  SAYS(replies[1], 3, 6);
  SAYS(replies[2], 5, 3, 6);
  for (int index = 0; index < 3; index++) {
    CHECK_EQUAL(tolva_reply_finish(replies[index]), index == 1 ? TOLVA_FINISH_STOP : TOLVA_FINISH_LENGTH);
    tolva_reply_release(replies[index]);
  }
}

static void test_a_reply_has_its_logprobs(void) {
  tolva_generator *generator = open_generator(false, NULL);
  tolva_reply *reply =
      START(generator, .prompt = TOKENS(3), .max_tokens = 1, .alternatives = 1, .suppress = TOKENS(2, 3));
  SUCCEEDS(tolva_generator_advance(generator, &reply, 1, 0, NULL));
  double total = 0;
  for (int token = 0; token < VOCABULARY; token++) {
    total += exp(cos(2 * M_PI * token / VOCABULARY));
  }
  const tolva_logprob *entries = tolva_reply_logprobs(reply, 0);
  CHECK(entries[0].token == 4 && entries[1].token == 3);
  CHECK_NEAR(entries[0].logprob, cos(2 * M_PI / VOCABULARY) - log(total), 1e-5);
  CHECK_NEAR(entries[1].logprob, 1 - log(total), 1e-5);
  CHECK(!tolva_reply_logprobs(reply, 1));
  tolva_reply_release(reply);
  tolva_generator_release(generator);
}

static void test_a_released_reply_leaves_its_prefix_until_that_is_forgotten(void) {
  tolva_generator *generator = open_generator(false, NULL);
  for (int turn = 0; turn < 3; turn++) {
    tolva_reply *reply = START(generator, .prompt = TOKENS(1, 1, 1));
    SUCCEEDS(turn == 2 ? tolva_generator_forget(generator) : NULL);
    SUCCEEDS(tolva_generator_advance(generator, &reply, 1, 2, NULL));
    SAYS(reply, 3, 6);
    CHECK_EQUAL(tolva_reply_reused(reply), turn == 1 ? 3 : 0);
    tolva_reply_release(reply);
  }
  tolva_generator_release(generator);
}

static void test_a_request_is_needed_only_during_the_call(void) {
  tolva_generator *generator = open_generator(true, NULL);
  int32_t tokens[] = {1, 6};
  char name[] = "turn";
  float angle = (float)(4 * M_PI / VOCABULARY);
  tolva_array *turn = wrap_floats(SHAPE(1, 1, 1), &angle, 1);
  tolva_reply *reply = START(generator, .prompt = {tokens, 1}, .end_tokens = {tokens + 1, 1}, .max_tokens = 9,
                             .input_names = NAMES(name), .inputs = &turn, .input_count = 1);
  memset(tokens, 0, sizeof tokens);
  memset(name, 0, sizeof name);
  memset(&angle, 0, sizeof angle);
  tolva_array_release(turn);
  SUCCEEDS(tolva_generator_advance(generator, &reply, 1, 0, NULL));
  SAYS(reply, 3, 6);
  tolva_reply_release(reply);
  tolva_generator_release(generator);
}

typedef struct meddler {
  tolva_generator *generator;
  tolva_reply *other;
  int questions;
} meddler;

static bool force_one(void *user, tolva_tokens tokens, float *logits, size_t vocabulary) {
  meddler *hooks = user;
  CHECK(tokens.ids[0] == 4 && vocabulary == VOCABULARY);
  FAILS(tolva_generator_forget(hooks->generator), RUN, "in the middle of another call");
  tolva_reply_release(hooks->other);
  hooks->other = NULL;
  logits[1] = 9;
  return true;
}

static tolva_verdict cancel_once_and_stop_at_three(void *user, tolva_tokens tokens) {
  if (++((meddler *)user)->questions == 2) {
    return TOLVA_CANCEL;
  }
  return tokens.count == 3 ? TOLVA_STOP : TOLVA_GO_ON;
}

static void test_callbacks_change_logits_cancel_and_stop(void) {
  tolva_generator *generator = open_generator(false, NULL);
  meddler hooks = {generator, .other = START(generator, .prompt = TOKENS(1), .beams = 2)};
  SUCCEEDS(tolva_generator_advance(generator, &hooks.other, 1, 2, NULL));
  tolva_reply *reply = START(generator, .prompt = TOKENS(4), .on_logits = force_one,
                             .should_stop = cancel_once_and_stop_at_three, .user = &hooks);
  FAILS(tolva_generator_advance(generator, &reply, 1, 0, NULL), STOPPED, "should_stop");
  SAYS(reply, 1);
  SUCCEEDS(tolva_generator_advance(generator, &reply, 1, 0, NULL));
  SAYS(reply, 1, 1, 1);
  CHECK_EQUAL(tolva_reply_finish(reply), TOLVA_FINISH_STOP);
  tolva_generator_release(generator);
  tolva_reply_release(reply);
}

static bool never(void *unused) {
  (void)unused;
  return false;
}

static void test_a_reply_without_an_end_can_be_stopped(void) {
  tolva_generator *generator = open_generator(false, NULL);
  tolva_reply *reply = START(generator, .prompt = TOKENS(0));
  FAILS(tolva_generator_advance(generator, &reply, 1, 0, SIZED(tolva_run_options, .keep_going = never)),
        STOPPED, "told to terminate");
  FAILS(tolva_generator_advance(generator, &reply, 1, 0, SIZED(tolva_run_options, .timeout = 0.01)), STOPPED,
        "timeout of 0.01 seconds");
  tolva_reply_release(reply);
  tolva_generator_release(generator);
}

enum { IDLE_REPLIES = 50 };

static void *release_replies(void *replies) {
  for (int index = 0; index < IDLE_REPLIES; index++) {
    tolva_reply_release(((tolva_reply **)replies)[index]);
  }
  return NULL;
}

static void test_another_thread_may_release_replies_meanwhile(void) {
  tolva_generator *generator = open_generator(false, NULL);
  tolva_reply *idle[IDLE_REPLIES];
  for (int index = 0; index < IDLE_REPLIES; index++) {
    idle[index] = START(generator, .prompt = TOKENS(1, 0, index % VOCABULARY));
  }
  SUCCEEDS(tolva_generator_advance(generator, idle, IDLE_REPLIES, 2, NULL));
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, release_replies, (void *)idle) == 0);
  for (int turn = 0; turn < IDLE_REPLIES; turn++) {
    tolva_reply *reply = START(generator, .prompt = TOKENS(1, 0, 2));
    SUCCEEDS(tolva_generator_advance(generator, &reply, 1, 3, NULL));
    SAYS(reply, 3, 6, 5);
    tolva_reply_release(reply);
  }
  pthread_join(thread, NULL);
  tolva_generator_release(generator);
}

static void test_wrong_arguments_are_refused(void) {
  tolva_generator *generator = NULL;
  tolva_model *model = load(NULL, language_model_file(false), NULL);
  FAILS(tolva_generator_create(NULL, NULL, &generator), INPUT, "'model' is NULL");
  FAILS(tolva_generator_create(model, SIZED(tolva_generator_options, .chunk = -1), &generator), CONFIG,
        "chunk");
  SUCCEEDS(tolva_generator_create(model, SIZED(tolva_generator_options, .context_length = 2), &generator));
  tolva_reply *reply = NULL;
#define REFUSES(code, words, ...) \
  FAILS(tolva_reply_create(generator, SIZED(tolva_request, __VA_ARGS__), &reply), code, words)
  REFUSES(INPUT, "'prompt' is NULL", .prompt = {NULL, 1});
  REFUSES(INPUT, "prompt[0] is 7", .prompt = TOKENS(7));
  REFUSES(LIMIT, "context of 2", .prompt = TOKENS(1, 1));
  REFUSES(CONFIG, "max_tokens is -1", .prompt = TOKENS(1), .max_tokens = -1);
  REFUSES(INPUT, "'inputs' is NULL", .prompt = TOKENS(1), .input_count = 1);
  REFUSES(INPUT, "has to be a tensor", .prompt = TOKENS(1), .input_count = 1, .input_names = NAMES("turn"),
          .inputs = &(tolva_array *){NULL});
  FAILS(tolva_reply_create(generator, NULL, &reply), INPUT, "'request' is NULL");
  FAILS(tolva_generator_advance(generator, &reply, 1, 0, NULL), INPUT, "'replies[0]' is NULL");
  FAILS(tolva_generator_advance(generator, NULL, 0, -1, NULL), INPUT, "-1 tokens");
  FAILS(tolva_generator_advance(NULL, NULL, 0, 0, NULL), INPUT, "'generator' is NULL");
  CHECK(tolva_reply_tokens(NULL).count == 0 && !tolva_reply_logprobs(NULL, 0) && !tolva_reply_finish(NULL));
  CHECK(tolva_reply_reused(NULL) == 0 && tolva_generator_vocabulary(NULL) == 0);
  tolva_reply_release(NULL);
  tolva_generator_release(NULL);
  tolva_generator_release(generator);
  tolva_model_release(model);
}

int main(void) {
  RUN(test_replies_advance_together_and_outlive_their_generator);
  RUN(test_a_reply_has_its_logprobs);
  RUN(test_a_released_reply_leaves_its_prefix_until_that_is_forgotten);
  RUN(test_a_request_is_needed_only_during_the_call);
  RUN(test_callbacks_change_logits_cancel_and_stop);
  RUN(test_a_reply_without_an_end_can_be_stopped);
  RUN(test_another_thread_may_release_replies_meanwhile);
  RUN(test_wrong_arguments_are_refused);
  return check_report();
}
