"""Free text to features: TF-IDF in any script, or a sentence-transformers model."""

import functools
import itertools
import os
import re
from typing import Any

import numpy as np
import pyarrow as pa
import regex
from numpy.typing import NDArray
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer

from pyg_sage_ext.graph.schema import Column
from pyg_sage_ext.io.atomic import to_path

MAX_WORDS = 10_000
TEXT_WIDTH = 128

# The scripts that put no space between words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc"
_UNSPACED_RUN = regex.compile(rf"[{_UNSPACED}]+")
_WORD = regex.compile(rf"[^\W{_UNSPACED}]+")
_ASCII_WORD = re.compile(r"\w+", re.ASCII)

# Its embedding is stored, to recognise the model that a schema was fitted with.
_REFERENCE_TEXT = "A graph has nodes and edges."


def split_words(text: str) -> list[str]:
    """Return the words of `text`, and in an unspaced script, its characters and their pairs."""
    if text.isascii():
        return _ASCII_WORD.findall(text)
    tokens = _WORD.findall(text)
    for run in _UNSPACED_RUN.findall(text):
        characters = regex.findall(r"\X", run)
        tokens += [*characters, *map("".join, itertools.pairwise(characters))]
    return tokens


def count_words(text: str) -> int:
    """Return the number of words, taking two characters of an unspaced script as one."""
    unspaced_length = 0 if text.isascii() else sum(map(len, _UNSPACED_RUN.findall(text)))
    return max(len(text.split()), unspaced_length // 2)


def fit_text(name: str, cells: pa.Array, encoder: str | None) -> Column:
    """Fit TF-IDF and reduce it by truncated SVD, or record the pretrained `encoder`."""
    if encoder is not None:
        encoder = str(to_path(encoder).resolve()) if to_path(encoder).is_dir() else str(encoder)
        reference = _load_encoder(encoder).encode(_REFERENCE_TEXT)
        arrays = {"reference": reference}
        return Column(name, "text", len(reference), [], arrays, options={"encoder": encoder})
    options = {"tokenizer": "unicode"}
    vectorizer = _build_vectorizer(options, max_features=MAX_WORDS)
    counts = vectorizer.fit_transform(cells.fill_null("").to_pylist())
    words, arrays = vectorizer.get_feature_names_out().tolist(), {"idf": vectorizer.idf_}
    if len(words) <= TEXT_WIDTH:
        return Column(name, "text", len(words), words, arrays, options=options)
    svd = TruncatedSVD(min(TEXT_WIDTH, counts.shape[0]), random_state=0).fit(counts)
    arrays["topics"] = np.ascontiguousarray(svd.components_.T, np.float32)
    return Column(name, "text", len(svd.components_), words, arrays, options=options)


def encode_text(column: Column, cells: pa.Array, encoder: str | None) -> NDArray:
    """Return `[len(cells), column.width]`. `encoder` is a new location of the column's model."""
    if "encoder" in column.options:
        return _encode_pretrained(column, cells, encoder or column.options["encoder"])
    vectorizer = _build_vectorizer(column.options, vocabulary=column.values)
    vectorizer.idf_ = column.arrays["idf"]
    counts = vectorizer.transform(cells.fill_null("").to_numpy(zero_copy_only=False))
    return counts @ column.arrays["topics"] if "topics" in column.arrays else counts.toarray()


def _build_vectorizer(options: dict[str, str], **kwargs: Any) -> TfidfVectorizer:
    if "tokenizer" not in options:  # The words of a format version 1 schema.
        return TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+", **kwargs)
    return TfidfVectorizer(sublinear_tf=True, tokenizer=split_words, token_pattern=None, **kwargs)


def _encode_pretrained(column: Column, cells: pa.Array, encoder: str) -> NDArray:
    model, expected = _load_encoder(str(encoder)), column.arrays["reference"]
    actual = model.encode(_REFERENCE_TEXT)
    tolerance = 0.01 * np.linalg.norm(expected)
    if actual.shape != expected.shape or np.linalg.norm(actual - expected) > tolerance:
        raise ValueError(
            f"the model {encoder!r} is not the one that encoded it in training, "
            f"{column.options['encoder']!r}. Pass that one's name or directory in `text_encoder`."
        )
    encoded = cells.dictionary_encode()
    vectors = np.zeros((len(encoded.dictionary) + 1, column.width), np.float32)
    if texts := encoded.dictionary.to_pylist():
        vectors[:-1] = model.encode(texts, show_progress_bar=False)
    return vectors[encoded.indices.fill_null(-1).to_numpy()]


@functools.lru_cache(1)
def _load_encoder(name: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise ImportError("`text_encoder` needs `pip install 'pyg-sage-ext[text]'`") from error
    try:
        return SentenceTransformer(os.path.expanduser(name), trust_remote_code=False)  # noqa: PTH111
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise OSError(f"`text_encoder={name!r}` is no model name or directory: {cause}") from error
