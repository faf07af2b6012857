import pytest
import torch

from opquant.llm._texts import windows

COUNT = 200_000


class Numbers:
    """A tokenizer whose words are their own ids. It counts the characters that it is given."""

    bos_token_id = COUNT

    def __init__(self):
        self.characters = 0

    def __call__(self, text, add_special_tokens=True, verbose=True):
        self.characters += len(text)
        return {"input_ids": [COUNT, 0] if add_special_tokens else list(map(int, text.split()))}


@pytest.mark.parametrize("context", [24, 1024])
@pytest.mark.parametrize("words_per_text", [COUNT, 7])
def test_a_long_text_is_tokenized_only_where_its_windows_lie(context, words_per_text):
    starts, tokenizer = range(0, COUNT, words_per_text), Numbers()
    texts = [" ".join(f"{word:07}" for word in range(start, min(start + words_per_text, COUNT))) for start in starts]
    rows = torch.cat([each.tokens for each in windows(texts, tokenizer, context, COUNT + 1)])
    assert rows.shape == (8192 // min(context, 512), min(context, 512)) and (rows[:, 0] == COUNT).all()
    assert (rows[:, 1:].diff() == 1).all() and (rows[0, 1], rows[-1, -1]) == (0, COUNT - 1)
    gaps = rows[:, 1].diff()
    assert gaps.min() > 0.9 * gaps.max()
    assert tokenizer.characters < sum(map(len, texts)) / 5


def test_a_short_text_has_the_windows_of_its_ids():
    as_text = windows([" ".join(map(str, range(12_000)))], Numbers(), 256, COUNT + 1)
    as_ids = windows([torch.arange(12_000)], Numbers(), 256, COUNT + 1)
    torch.testing.assert_close([each[:2] for each in as_text], [each[:2] for each in as_ids])


def test_a_long_text_of_few_tokens_repeats_none():
    found = windows([(" " * 1000).join(map(str, range(200)))], Numbers(), 256, COUNT + 1)
    assert (torch.cat([each.tokens[0, 1:] for each in found]).diff() > 0).all()
