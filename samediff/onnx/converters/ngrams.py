"""TfIdfVectorizer on integer tokens."""

from collections.abc import Sequence

import numpy as np

from samediff.errors import SameDiffError, choice
from samediff.graph import SDVariable, cast, literal
from samediff.graph.types import FLOAT32, INT64, HostArray
from samediff.onnx.registry import Node, converter
from samediff.ops import array, math
from samediff.ops.array.indexing import positions

V = SDVariable
Ints = Sequence[int]


def _place_in(table: HostArray, x: V) -> V:
    """Where each of `x` is in an ascending table; the table's length if it is not there."""
    places = math.minimum(array.searchsorted(literal(table), x), len(table) - 1)
    return array.where(array.take(literal(table), places) == x, cast(places, INT64), len(table))


def _found(tokens: V, grams: HostArray, gap: int) -> V:
    """For each place of [N, C], the row of `grams` that starts there; their count if none does.

    Prefixes are numbered one token at a time, so the work grows with the log of the pool's size.
    """
    words, digits = np.unique(grams, return_inverse=True)
    base, digits, ids = len(words) + 1, digits.reshape(grams.shape), _place_in(words, tokens)
    prefix, prefixes = ids, digits[:, 0]
    for i in range(1, grams.shape[1]):
        following = array.pad(ids, [(0, 0), (0, i * gap)], constant_values=len(words))[:, i * gap :]
        codes, prefixes = np.unique(prefixes * base + digits[:, i], return_inverse=True)
        prefix = _place_in(codes, prefix * base + following)
    if len(np.unique(prefixes)) < len(grams):
        raise SameDiffError("its pool lists an n-gram twice")
    return array.take(literal(np.append(np.argsort(prefixes), len(grams))), prefix)


@converter("TfIdfVectorizer")
def count_ngrams(
    node: Node, x: V, *, max_gram_length: int, max_skip_count: int, min_gram_length: int,
    mode: str, ngram_counts: Ints, ngram_indexes: Ints, pool_int64s: Ints,
    weights: Sequence[float] = (),
) -> V:  # fmt: skip
    mode = choice("mode", mode, ("tf", "idf", "tfidf"))
    if x.ndim not in (1, 2):
        raise SameDiffError(f"it needs one row of tokens or a batch of them, but its input is {x}")
    pools = np.split(np.array(pool_int64s, INT64), ngram_counts)[1:]
    weights = weights if weights and mode != "tf" else [1.0] * len(ngram_indexes)
    count = sum(len(pool) / n for n, pool in enumerate(pools, 1))
    if not count == len(ngram_indexes) == len(weights):
        raise SameDiffError(f"it needs an index and a weight for each of its {count:g} n-grams")
    tokens, width = cast(x if x.ndim == 2 else x[None], INT64), max(ngram_indexes) + 1
    counts = array.zeros([array.size(tokens, 0), width + 1], FLOAT32)  # the last column for misses
    first, reduction = 0, "update" if mode == "idf" else "add"
    for n, pool in enumerate(pools, 1):
        grams = pool.reshape(-1, n)
        own, first = slice(first, first + len(grams)), first + len(grams)
        if not len(grams) or not min_gram_length <= n <= max_gram_length:
            continue
        columns = literal([*ngram_indexes[own], width], INT64)
        worths = literal([*weights[own], 0], FLOAT32)
        for gap in range(1, 2 if n == 1 else max_skip_count + 2):
            hits = _found(tokens, grams, gap)
            rows = array.broadcast_to(positions(hits, 0), array.shape(hits))
            places = array.stack([rows, array.take(columns, hits)], -1)
            counts = array.scatter_nd(counts, places, array.take(worths, hits), reduction)
    return counts[:, :width] if x.ndim == 2 else counts[0, :width]
