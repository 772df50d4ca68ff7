"""Where the labels are many, no set spends two demos on one label while another has none."""

import functools
from collections.abc import Callable, Collection

import numpy as np

from shotsmith.optimizers.arena import Arena
from shotsmith.optimizers.search.checks import Demos

MANY_LABELS = 10
"""Up to this many, a search checks each label often enough to learn for itself which need a demo."""


def covering(arena: Arena, exempt: Collection[Demos] = ()) -> Callable[[Demos], Demos]:
    """A function that swaps each demo of a repeated label for the next candidate of a missing one that fits."""
    labels, lengths = arena.candidate_labels, arena.lengths
    if labels is None or len(arena.job.labels) <= MANY_LABELS:
        return lambda demos: demos

    @functools.cache
    def cover(demos: Demos) -> Demos:
        if demos in exempt or demos in arena.baselines.values():
            return demos
        chosen = np.array(demos)
        for place, demo in enumerate(demos):
            if labels[demo] in labels[chosen[:place]]:
                room = arena.job.settings.max_length - lengths[chosen].sum() + lengths[demo]
                spare = np.flatnonzero(~np.isin(labels, labels[chosen]) & (lengths <= room))
                if spare.size:
                    chosen[place] = spare[np.searchsorted(spare, demo) % spare.size]
        return tuple(chosen.tolist())

    return cover
