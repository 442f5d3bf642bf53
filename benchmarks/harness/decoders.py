"""Each engine's fastest way to generate text, behind one interface. All of them sample in their own C."""

import ctypes
import json
from typing import Protocol

import numpy as np

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}


class Decoder(Protocol):
    """It is made from a file or a folder, a number of threads, and options. No token ends a sequence."""

    def encode(self, text: str) -> list[int]: ...

    def reserve(self, sequences: int, length: int) -> None:
        """Forgets everything, and makes room for that many sequences of that many tokens."""

    def read(self, prompts: list[list[int]]) -> None:
        """Reads a prompt for each sequence, all of one length, and samples the tokens that follow them."""

    def advance(self, count: int) -> None:
        """Runs that many times more, and samples a token for each sequence each time."""

    def score(self, prompt: list[int], tokens: list[int]) -> list[float]:
        """In place of those two: the loss of each token after the prompt, with a run for each."""


def loss(logits: np.ndarray, token: int) -> float:
    shifted = logits.astype(np.float64) - logits.max()
    return float(np.log(np.exp(shifted).sum()) - shifted[token])


class Tolva:
    def __init__(self, folder: str, threads: int, **options):
        import tolva

        self.generator = tolva.Generator(folder, tolva.Context(threads=threads), **options)

    def encode(self, text):
        return self.generator.encode(text)

    def reserve(self, _sequences, _length):
        self.generator.forget()

    def generate(self, count):
        options = {"max_tokens": count, "end_tokens": (), "seed": 0, **SAMPLING}
        replies = self.generator.generate_batch(self.texts, **options)
        self.texts = [text + reply.tokens for text, reply in zip(self.texts, replies, strict=True)]
        return replies

    def read(self, prompts):
        self.texts = prompts
        self.generate(1)

    def advance(self, count):
        if any(reply.reused_tokens != reply.prompt_tokens - 1 for reply in self.generate(count)):
            raise RuntimeError("the generator did not keep its caches between two calls")

    def score(self, prompt, tokens):
        losses = []

        def force_next(_, logits):
            token = tokens[len(losses)]
            losses.append(loss(logits, token))
            logits[token] = logits.max() + 1

        self.generator.generate(prompt, max_tokens=len(tokens), end_tokens=(), on_logits=force_next)
        return losses

    def bytes_without_cache(self) -> float:
        """What the steps of one token move, when there is next to no past."""
        return sum(step.bytes for step in self.generator.profile(self.encode("A"), max_tokens=3))


class LlamaCpp:
    """Through llama.h alone. Its defaults repack the weights, and keep the cache in float16."""

    def __init__(self, file: str, threads: int, *, flash: bool = True, mmap: bool = True):
        import llama_cpp as llama

        self.llama, self.threads, self.flash, self.room = llama, threads, flash, None
        llama.llama_backend_init()
        options = llama.llama_model_default_params()
        options.load_mode = llama.LLAMA_LOAD_MODE_MMAP if mmap else llama.LLAMA_LOAD_MODE_NONE
        self.model = llama.llama_model_load_from_file(file.encode(), options)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {file}")
        self.vocabulary = llama.llama_model_get_vocab(self.model)
        self.sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        for stage in (
            llama.llama_sampler_init_top_k(SAMPLING["top_k"]),
            llama.llama_sampler_init_temp(SAMPLING["temperature"]),
            llama.llama_sampler_init_top_p(SAMPLING["top_p"], 1),
            llama.llama_sampler_init_dist(0),
        ):
            llama.llama_sampler_chain_add(self.sampler, stage)

    def encode(self, text):
        data = text.encode()
        tokens = (ctypes.c_int32 * len(data))()
        return tokens[: self.llama.llama_tokenize(self.vocabulary, data, len(data), tokens, len(data), 0, 0)]

    def reserve(self, sequences, length):
        llama, self.length = self.llama, 0
        if self.room == (sequences, length):  # Its buffers then stay warm.
            llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
            return
        if self.room:
            llama.llama_free(self.context)
            llama.llama_batch_free(self.batch)
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = sequences * length
        options.n_seq_max = options.n_outputs_max = sequences
        options.n_threads = options.n_threads_batch = self.threads
        options.flash_attn_type = int(self.flash)
        self.context = llama.llama_init_from_model(self.model, options)
        self.batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self.room = sequences, length

    def run(self, rows: list[list[int]]) -> range:
        """Gives the place of each sequence's logits."""
        batch, each = self.batch, len(rows[0])
        batch.n_tokens = len(rows) * each
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                place = sequence * each + offset
                batch.token[place], batch.pos[place] = token, self.length + offset
                batch.n_seq_id[place], batch.seq_id[place][0] = 1, sequence
                batch.logits[place] = offset == each - 1
        if (code := self.llama.llama_decode(self.context, batch)) != 0:
            raise RuntimeError(f"llama_decode gives {code}")
        self.length += each
        return range(each - 1, batch.n_tokens, each)

    def read(self, prompts):
        sample = self.llama.llama_sampler_sample
        self.last = [[sample(self.sampler, self.context, place)] for place in self.run(prompts)]

    def advance(self, count):
        for _ in range(count):
            self.read(self.last)

    def score(self, prompt, tokens):
        shape, losses = [self.llama.llama_vocab_n_tokens(self.vocabulary)], []
        for index, token in enumerate(tokens):
            (place,) = self.run([[tokens[index - 1]] if index else prompt])
            logits = self.llama.llama_get_logits_ith(self.context, place)
            losses.append(loss(np.ctypeslib.as_array(logits, shape), token))
        return losses


class GenAI:
    """onnxruntime-genai, whose cache has one buffer for the past and the present."""

    def __init__(self, folder: str, threads: int):
        import onnxruntime_genai as genai

        config = genai.Config(folder)
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}})
        )
        self.genai, self.model = genai, genai.Model(config)

    def encode(self, text):
        return self.genai.Tokenizer(self.model).encode(text).tolist()

    def reserve(self, sequences, length):
        options = self.genai.GeneratorParams(self.model)
        lengths = {"batch_size": sequences, "min_length": length, "max_length": length}
        options.set_search_options(do_sample=True, random_seed=0, **lengths, **SAMPLING)
        self.generator = self.genai.Generator(self.model, options)

    def read(self, prompts):
        self.generator.append_tokens(np.int32(prompts))
        self.generator.generate_next_token()

    def advance(self, count):
        for _ in range(count):
            self.generator.generate_next_token()

    def score(self, prompt, tokens):
        losses = []
        for index, token in enumerate(tokens):
            self.generator.append_tokens(np.int32([tokens[index - 1]] if index else prompt))
            losses.append(loss(self.generator.get_logits()[0, -1], token))
        return losses


DECODERS: dict[str, type[Decoder]] = {"tolva": Tolva, "llama.cpp": LlamaCpp, "genai": GenAI}
