// Prototypes that users register. tv_registry_find finds them after the built-in ones, at every opset.
//
// Nodes refer to prototypes without counting references, so a registered one is never freed. Registering a
// name again, or removing it, only hides the earlier prototype from later lookups.
#pragma once

#include "graph/infer.h"

// `op` and all that it refers to must last for ever. The name of a built-in operator is a TV_CONFIG_ERROR.
TV_MUST_USE tv_status tv_custom_op_add(const tv_op *op);
// The checks that tv_custom_op_add makes.
TV_MUST_USE tv_status tv_custom_op_check(const tv_op *op);
// Returns whether there was one.
bool tv_custom_op_remove(const char *domain, const char *name);
// `domain` is "" for the default one. NULL if there is none.
const tv_op *tv_custom_op_find(const char *domain, const char *name);

// Splits "com.acme::Foo" or "Foo". The default domain comes out as NULL, and the parts live in `region`.
TV_MUST_USE tv_status tv_op_split_name(const char *full_name, tv_region *region, const char **out_domain,
                                       const char **out_name);

// The default inference: every output has the first input's dtype, and the shape that all broadcast to.
TV_MUST_USE tv_status tv_custom_infer_default(tv_infer *infer);
// Ends a user's inference. Each output needs a dtype that its port allows; and in a shape plan, the result
// must not contradict what was inferred when the graph was built, which later nodes have relied on.
TV_MUST_USE tv_status tv_custom_infer_check(const tv_infer *infer);
