"""Runs in the export environment, and replaces the questions in a JSON file by transformers' answers."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers


def tokenize(folder, texts, token_lists, chats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return {
        "tokens": [tokenizer(text).input_ids for text in texts],
        "texts": tokenizer.batch_decode(token_lists, skip_special_tokens=True),
        "chats": [chat_tokens(tokenizer, chat) for chat in chats],
    }


def chat_tokens(tokenizer, chat):
    is_begun = chat[-1]["role"] == "assistant"
    ending = {"add_generation_prompt": not is_begun, "continue_final_message": is_begun}
    return tokenizer.apply_chat_template(chat, return_dict=False, **ending)


def reply(folder, chats, max_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    replies = []
    for chat in chats:
        prompt = torch.tensor([chat_tokens(tokenizer, chat)])
        options = {
            "attention_mask": torch.ones_like(prompt),
            "max_new_tokens": max_tokens,
            "do_sample": False,
        }
        tokens = model.generate(prompt, **options)[0, prompt.shape[1] :].tolist()
        replies.append([tokens, tokenizer.decode(tokens, skip_special_tokens=True)])
    return replies


def logits(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor(tokens)).logits.tolist()


def search(folder, kind, prompt, sound_file, max_tokens, beams):
    """The tokens of the prompt, all that `generate` returns, and the text of that."""
    model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if prompt is None:
        asked, feed = None, {"input_features": torch.from_numpy(np.load(sound_file))}
    else:
        asked = tokenizer(prompt).input_ids if isinstance(prompt, str) else chat_tokens(tokenizer, prompt)
        feed = {"input_ids": torch.tensor([asked]), "attention_mask": torch.ones(1, len(asked), dtype=int)}
    tokens = model.generate(**feed, do_sample=False, max_new_tokens=max_tokens, num_beams=beams)[0].tolist()
    return asked, tokens, tokenizer.decode(tokens, skip_special_tokens=True)


if __name__ == "__main__":
    torch.set_num_threads(1)  # Its threads spin, which on a busy machine takes many times as long.
    exchange = Path(sys.argv[1])
    questions = json.loads(exchange.read_text())
    exchange.write_text(json.dumps([globals()[name](*arguments) for name, *arguments in questions]))
