// This folder is the host's side of plugins, whose contract is include/tolva/plugin.h. Start with load.c,
// which opens one and collects what it registers. host.c has the functions that a plugin calls; kernel.c,
// adapter.c and delegate.c call the plugin.
#pragma once

#include "backend/delegate.h"

// Runs a shared library's registration, and appends a line to `names` for each thing that it adds. Only a
// user's explicit call may lead here, never a model file. The library is never unloaded.
TV_MUST_USE tv_status tv_plugin_load(const char *path, tv_text *names);
// The newest delegate of that name that a plugin has registered, borrowed; or NULL.
tv_delegate *tv_plugin_find_delegate(const char *name);
