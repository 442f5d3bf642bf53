// Checks a request, and makes a copy that needs nothing of the caller's.
#pragma once

#include "api/api.h"

// The copy has its defaults filled in, and a `max_tokens` that allows for the context, of which 0 is none.
// Its prompt is still the caller's. Release its inputs also after a failure.
TV_MUST_USE tv_status tv_request_read(const tolva_request *given, int64_t vocabulary, int64_t context_length,
                                      tv_region *region, tolva_request *out_request);
// Leaves their names and their count.
void tv_request_release_inputs(tolva_request *request);
