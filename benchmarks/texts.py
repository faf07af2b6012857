"""Chats and code on which to score a language model, as windows of 128 tokens. Neither is among its own requests."""

import importlib
import inspect
from typing import Any

import torch
from torch import Tensor

LENGTH, COUNT = 128, 32

QUESTIONS = (
    "Why is the sky blue?",
    "Give me three tips for a job interview.",
    "How do I make a vegetable soup?",
    "What is the difference between a virus and a bacterium?",
    "Write a poem about autumn.",
    "How does compound interest work?",
    "Recommend some books for a teenager who likes science.",
    "What should I pack for a hike in the mountains?",
    "Explain the rules of chess to a child.",
    "My laptop is very slow. What can I do?",
    "Write a thank-you note to a teacher.",
    "What are the main causes of climate change?",
    "How can I get better at running?",
    "Tell me about the history of jazz.",
    "What is a database index, and when should I use one?",
    "Suggest a name and a slogan for a bakery, and say why.",
)
MODULES = ("argparse", "calendar", "csv", "fractions", "heapq", "shutil", "tarfile", "textwrap")


@torch.no_grad()
def chats(model: Any, tokenizer: Any) -> list[Tensor]:
    """Return chats in the model's template: two answers to each question, which the float model samples."""
    turns = [[{"role": "user", "content": question}] for question in QUESTIONS] * (COUNT // len(QUESTIONS))
    texts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    prompts = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left", add_special_tokens=False)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        new = LENGTH - int(prompts.attention_mask.sum(1).min())
        rows = model.generate(**prompts, do_sample=True, temperature=0.7, min_new_tokens=new, max_new_tokens=new)
    return [
        row[int((mask == 0).sum()) :][None, :LENGTH] for row, mask in zip(rows, prompts.attention_mask, strict=True)
    ]


def code(tokenizer: Any) -> list[Tensor]:
    """Return windows that lie evenly in the source of some modules of Python's standard library."""
    windows = []
    for name in MODULES:
        ids = tokenizer(inspect.getsource(importlib.import_module(name)), return_tensors="pt", verbose=False).input_ids
        starts = torch.linspace(0, ids.shape[1] - LENGTH, COUNT // len(MODULES) + 2)[1:-1].long()
        windows += [ids[:, start : start + LENGTH] for start in starts]
    return windows
