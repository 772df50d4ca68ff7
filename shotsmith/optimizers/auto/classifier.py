"""Fitting the light classifier: ridge regression on the labels, then one temperature.

It was as accurate as logistic regression on the development tasks. Its leave-one-out predictions are exact and cost no
refit, and its time hardly grows with the number of labels.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from scipy import optimize, sparse
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import gen_batches
from sklearn.utils.extmath import safe_sparse_dot

from shotsmith.data.rows import Row
from shotsmith.models.encoder import DEFAULT_ENCODER, JOINED_ENCODER, Embedder
from shotsmith.programs.classifier import Array, Classifier, Vocabulary, log_softmax, ngrams
from shotsmith.programs.content import text_of

_NGRAM_SHARES = (0.3, 0.65)  # of a row's squared length; the embedding has the rest
_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0)
_MOST_SOLVED = 2500  # rows or n-grams: one of the two must be this few, since time grows with its cube
_MOST_NGRAMS, _MOST_WEIGHTS, _MOST_COUNTED_ROWS = 20_000, 1_000_000, 10_000
_BATCH = 5000
_MOST_JOINED_CHARACTERS = 2_000_000  # about six minutes of embedding on one core
_READ_CHARACTERS = 2000  # about where the encoders cut a text


def encoder_for(rows: Sequence[Row]) -> str:
    """The better encoder, unless it would take too long."""
    characters = sum(min(len(text_of(row.inputs, row.inputs)), _READ_CHARACTERS) for row in rows)
    return JOINED_ENCODER if characters <= _MOST_JOINED_CHARACTERS else DEFAULT_ENCODER


def fit_classifier(
    texts: Sequence[str], vectors: np.ndarray, gold: np.ndarray, labels: int, left_out: np.ndarray, embedder: Embedder
) -> tuple[Classifier, np.ndarray]:
    """The classifier of all the rows, and for each `left_out` row the logits that it would give without that row."""
    vocabulary = _vocabulary(texts, labels)
    columns, values = zip(*(vocabulary.tfidf(ngrams(text)) for text in texts), strict=True)
    parts = np.concatenate(values), np.concatenate(columns), np.cumsum([0, *map(len, columns)])
    tfidf = sparse.csr_array(parts, shape=(len(texts), vocabulary.hashes.shape[0]), dtype=float)
    dense = np.column_stack([vectors, np.ones(len(texts), dtype=np.float32)])
    targets = OneHotEncoder(categories=[np.arange(labels)]).fit_transform(gold[:, None])
    solve = _by_rows if len(texts) <= _MOST_SOLVED else _by_columns
    fits = ((*_calibrated(held, gold[left_out]), fit, held) for fit, held in solve(dense, tfidf, targets, left_out))
    _, sharpness, weights, held = min(fits, key=lambda fit: fit[0])
    # A common shift changes no probability, and leaves float16 more digits for what does.
    weights = sharpness * (weights - weights.mean(axis=1, keepdims=True))
    width = vectors.shape[1]
    classifier = Classifier(
        embedder=embedder,
        vocabulary=vocabulary,
        vector_weights=Array.of(weights[:width], "<f2"),
        bias=Array.of(weights[width]),
        ngram_weights=Array.of(weights[width + 1 :], "<f2"),
    )
    return classifier, sharpness * held


def _vocabulary(texts: Sequence[str], labels: int) -> Vocabulary:
    # A stride could follow a pattern in the rows' order, so the sample is random.
    counted = np.random.default_rng(0).permutation(len(texts))[:_MOST_COUNTED_ROWS]
    counts = Counter(chain.from_iterable(ngrams(texts[row]) for row in counted))
    size = min(_MOST_NGRAMS if len(texts) <= _MOST_SOLVED else _MOST_SOLVED, _MOST_WEIGHTS // labels)
    hashes, frequencies = np.array(sorted(counts.most_common(size)), dtype=np.int64).reshape(-1, 2).T
    idf = 1 + np.log((1 + len(counted)) / (1 + np.append(frequencies, 1)))
    return Vocabulary(hashes=Array.of(hashes, "<u4"), idf=Array.of(idf[:-1]), unknown_idf=idf[-1])


def _scales(dense: np.ndarray, tfidf: sparse.csr_array) -> Iterator[np.ndarray]:
    """Each weighting of the columns that is tried, squared. The last dense column is the intercept's."""
    for share in _NGRAM_SHARES:
        yield np.repeat([1 - share, 1, share], [dense.shape[1] - 1, 1, tfidf.shape[1]])[:, None]


def _by_rows(
    dense: np.ndarray, tfidf: sparse.csr_array, targets: sparse.csr_array, left_out: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each setting's weights and leave-one-out predictions, from the products of rows."""
    wanted, width = targets.toarray(), dense.shape[1]
    for scale in _scales(dense, tfidf):
        kernel = dense * scale[:width, 0] @ dense.T + scale[-1] * safe_sparse_dot(tfidf, tfidf.T, dense_output=True)
        spectrum, basis = np.linalg.eigh(kernel)
        projected = basis.T @ wanted
        for penalty in _PENALTIES:
            dual = basis @ (projected / (spectrum + penalty)[:, None])
            held = wanted - dual / (basis**2 @ (1 / (spectrum + penalty)))[:, None]
            yield scale * np.vstack([dense.T @ dual, tfidf.T @ dual]), held[left_out]


def _by_columns(
    dense: np.ndarray, tfidf: sparse.csr_array, targets: sparse.csr_array, left_out: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The same from the products of columns, which take one pass over any number of rows."""
    batches = ((dense[rows].astype(float), tfidf[rows]) for rows in gen_batches(len(dense), _BATCH))
    upper = sum(np.hstack([block.T @ block, block.T @ words]) for block, words in batches)
    words = safe_sparse_dot(tfidf.T, tfidf, dense_output=True)
    gram = np.vstack([upper, np.hstack([np.asarray(upper)[:, dense.shape[1] :].T, words])])
    totals = np.vstack([(targets.T @ dense).T, (tfidf.T @ targets).toarray()])
    rows, wanted = np.hstack([dense[left_out], tfidf[left_out].toarray()]), targets[left_out].toarray()
    for scale in map(np.sqrt, _scales(dense, tfidf)):
        spectrum, basis = np.linalg.eigh(scale * gram * scale.T)
        basis *= scale
        projected, rotated = basis.T @ totals, rows @ basis
        for penalty in _PENALTIES:
            solved = projected / (spectrum + penalty)[:, None]
            leverage = rotated**2 @ (1 / (spectrum + penalty))
            yield basis @ solved, wanted - (wanted - rotated @ solved) / (1 - leverage)[:, None]


def _calibrated(predictions: np.ndarray, gold: np.ndarray) -> tuple[float, float]:
    """The least log-loss over temperatures, and the factor that gives it."""
    rows, labels = predictions.shape
    doubt = 1 / (rows + 2)  # Laplace's rule: rows that are all right do not prove certainty
    targets = np.where(np.arange(labels) == gold[:, None], 1 - doubt, doubt / (labels - 1))
    best = optimize.minimize_scalar(
        lambda factor: -(targets * log_softmax(np.exp(factor) * predictions)).sum(),
        bounds=(-1, 5),
        method="bounded",
        options={"xatol": 0.02},
    )
    return best.fun, np.exp(best.x)
