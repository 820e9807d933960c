"""A huge text is refused before it is tokenized whole, and a text that fits never is."""

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.errors import refused
from trainer.encoding.tokenizer import WINDOW_CHARACTERS, ConversationTokenizer, FarTooLong


def word_piece():
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2, "x": 3}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    return backend


def doubling():
    """Its longest token has 1,024 characters, and one of its special tokens swallows the spaces after it."""
    runs = ["a" * 2**power for power in range(11)]
    backend = Tokenizer(
        models.BPE({each: at for at, each in enumerate([*runs, " ", "x"])}, [(r, r) for r in runs[:-1]])
    )
    backend.add_special_tokens([AddedToken("<end>", rstrip=True)])
    return backend


def tokenizer_of(backend):
    return ConversationTokenizer(PreTrainedTokenizerFast(tokenizer_object=backend()))


@pytest.mark.parametrize(
    ("backend", "text"),
    [
        (word_piece, "a" + " " * 140_000 + "a"),
        (word_piece, "a" * 140_000),
        (word_piece, " " * (WINDOW_CHARACTERS - 99) + "a" * 198),
        (doubling, "a" * 140_000),
        (doubling, "a<end>" + " " * 140_000 + "a"),
    ],
    ids=["deleted spaces", "one unknown word", "a word that is known once cut", "long tokens", "swallowed spaces"],
)
def test_a_long_text_with_few_tokens_fits_its_exact_limit(backend, text):
    tokenizer = tokenizer_of(backend)
    tokens = tokenizer.encode(text)
    tokenizer.limit = len(tokens)
    assert len(tokens) < 200 and tokenizer.encode(text) == tokens


@pytest.mark.parametrize("method", ["encode", "encode_whole"])
def test_only_one_window_of_a_huge_text_is_tokenized(method, monkeypatch):
    tokenizer, lengths = tokenizer_of(word_piece), []
    tokenizer.limit, encode = 4096, tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda text: lengths.append(len(text)) or encode(text))
    with refused("too_long", "4,096", kind=FarTooLong):
        getattr(tokenizer, method)("a " * 1_950_000)
    assert lengths == [WINDOW_CHARACTERS]
