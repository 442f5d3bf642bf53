"""Generating text. The loop, the sampling and the cache are the engine's; this is what surrounds them.

Start with `generator`. On the way in, `checkpoint` turns a folder into models, `options` checks a call's
options, and `chat` and `tokenizer` turn its prompt into tokens. On the way out, `transcript` turns tokens
into text, and `reply` has what the caller gets.
"""
