from collections import Counter

import numpy as np
import pytest

from shotsmith.optimizers.subsets import auto_cot, central_cover, clusters, facility_location, graph_cut

SELECTORS = {
    "central_cover": central_cover,
    "labelled_cover": lambda vectors, k, **limit: central_cover(vectors, k, np.arange(len(vectors)) % 3, **limit),
    "facility_location": facility_location,
    "graph_cut": graph_cut,
    "auto_cot": lambda vectors, k, **limit: auto_cot(vectors, k, np.random.default_rng(0), **limit),
}


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def blobs(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return unit(np.eye(8)[labels] + np.random.default_rng(0).normal(0, 0.03, (len(labels), 8))), labels


@pytest.mark.parametrize("select", SELECTORS.values(), ids=SELECTORS)
def test_k_distinct_rows_within_the_limit_even_among_duplicates(select):
    rng = np.random.default_rng(0)
    for _ in range(60):
        size = rng.integers(1, 15)
        k = rng.integers(1, size + 1)
        vectors = unit(rng.normal(size=(size, 4)))[rng.integers(rng.integers(1, size + 1), size=size)]
        lengths = rng.integers(1, 50, size)
        limit = np.sort(lengths)[:k].sum() + rng.choice([0, 10, 1000])
        demos = select(vectors, k, lengths=lengths, max_length=limit)
        assert len(set(demos)) == len(demos) == k
        assert all(type(row) is int for row in demos)
        assert lengths[list(demos)].sum() <= limit
        assert demos == select(vectors, k, lengths=lengths, max_length=limit)


@pytest.mark.parametrize("vectors", [np.tile([1.0, 0.0], (6, 1)), np.zeros((6, 2)), np.eye(4)])
def test_no_cluster_is_empty(vectors):
    assert set(clusters(vectors, 4, np.random.default_rng(0))) == {0, 1, 2, 3}


def test_auto_cot_takes_the_centre_of_each_blob():
    vectors, labels = blobs([20, 10, 5])
    centres = {np.argmax(vectors @ vectors[labels == label].mean(axis=0)) for label in range(3)}
    assert set(auto_cot(vectors, 3, np.random.default_rng(0))) == centres


@pytest.mark.parametrize(
    ("k", "expected"), [(1, {1: 1}), (2, {1: 1, 2: 1}), (3, {0: 1, 1: 1, 2: 1}), (7, {0: 1, 1: 4, 2: 2})]
)
def test_central_cover_takes_the_commonest_labels_first(k, expected):
    vectors, labels = blobs([2, 40, 19])
    assert Counter(labels[list(central_cover(vectors, k, labels))]) == expected


def test_central_cover_starts_at_the_centre_and_then_spreads():
    vectors, labels = blobs([11, 10, 10])
    demos = central_cover(vectors, 3)
    assert demos[0] == np.argmax(vectors @ vectors.mean(axis=0))
    assert set(labels[list(demos)]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("select", "objective"),
    [
        (facility_location, lambda weights, demos: weights[demos].max(axis=0).sum()),
        (graph_cut, lambda weights, demos: np.delete(weights[demos], demos, axis=1).sum()),
    ],
)
def test_each_pick_is_the_best_for_the_objective(select, objective):
    vectors = unit(np.random.default_rng(1).normal(size=(30, 5)))
    weights = (1 + vectors @ vectors.T) / 2
    demos = list(select(vectors, 5))
    for step in range(5):
        best = max(objective(weights, [*demos[:step], row]) for row in range(30) if row not in demos[:step])
        assert objective(weights, demos[: step + 1]) == pytest.approx(best)
