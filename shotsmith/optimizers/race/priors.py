"""Every setting of Race's search. They were tuned on simulations and on SmolLM2-360M's answers to TREC questions."""

from dataclasses import dataclass

Normal = tuple[float, float]
"""A prior mean and standard deviation."""


@dataclass(frozen=True)
class Priors:
    """Effects on the score, and their standard deviations (SD), are in units of the SD of one check's noise."""

    # Rounds. Each ends in a wait for its slowest request, so a large budget goes in few rounds of whole waves.
    wave: int = 32  # the usual number of requests in flight
    wide_round_waves: int = 4
    wide_rounds: tuple[int, int] = (8, 12)  # the fewest and the most
    narrow_round_ratio: int = 6  # a smaller budget has this many times as many checks in a round as it has rounds
    smallest_round: int = 40  # checks
    usual_round: int = 60  # checks. In larger rounds, the next two grow with the square root of the size.
    first_round_items: int = 2  # many sets on 2 items did better than fewer on 3 or 4, or more on 1
    last_round_sets: int = 3

    # Stopping
    most_checks_an_item: int = 30  # more would fit the validation items' accidents and little else
    fewest_items_counted: int = 10
    settling_checks: tuple[int, int] = (120, 400)  # between these, the least expected gain that is worth going on for
    settling_gains: tuple[float, float] = (0.005, 0.035)  # rises from the first of these to the second

    # Proposals, which the model judges at no cost in checks
    first_proposals: int = 300
    proposals: int = 150  # in each later round
    mutants: int = 90  # among those, once a third of the rounds are done
    parents: int = 4  # the top sets that are mutated
    leaders: int = 8  # the top sets that are reported, and that mutants borrow demos from
    optimism: float = 2.0  # sets are checked in order of their mean plus this many SDs
    covering_share: float = 0.7  # of fresh sets cover all the labels that they can; the rest test whether that helps
    covering_draws: int = 4  # rows drawn for each demo, to cover the labels from
    uneven_labels: bool = False  # in place of both, each fresh set draws its labels in random proportions
    most_changes: int = 1  # in a mutant
    from_pool: float = 0.55  # the share of mutants with a new demo from the pool
    from_leader: float = 0.3  # and with one from another leader. The rest only change the order.
    fewest_demos: int = 1  # with k=None
    most_demos: tuple[int, int] = (12, 48)  # with k=None, the number of labels, kept within these
    demo_cost: float = 0.002  # with k=None, the share of the scores' range that a demo of average length must add

    # How much sets differ
    set_sds: tuple[float, ...] = (0, 0.18, 0.35, 1, 3)  # recorded models are near the second
    set_sd_chances: tuple[float, ...] = (0.5, 0.37, 0.1, 0.02, 0.01)
    intercept_variance: float = 0.2  # of what all sets have in common
    demo_variance: float = 0.35  # this and the next three weigh the parts of a set's effect: each of its demos,
    pair_variance: float = 0.4  # each pair of them,
    label_mix_variance: float = 0.3  # the shares of its labels,
    own_variance: float = 0.2  # and the rest, such as the order
    label_mix_scale: float = 2  # the length scale of the labels' shares, in mean distances between sets
    most_item_shrinkage: int = 5  # an item's mean is shrunk as if it had up to this many more checks, all average

    # The effects of a set's features on its score
    coverage_effect: Normal = (0.4, 0.3)  # of showing every label
    start_effect: Normal = (0.1, 0.1)  # of being a starting set
    size_effect: Normal = (0.05, 0.1)  # of the logarithm of the size
    size_curvature: Normal = (0.0, 0.05)  # of that logarithm's squared distance from the usual size's
    length_effect: Normal = (0.05, 0.08)  # with no labels, of demos that are one SD longer
    usual_size: int = 4
    bias_effect: Normal = (-2.2, 0.45)  # of the distance between the shares of the answers and of the gold labels

    # What the chosen labels and their probabilities say
    bias_sd: float = 0.35  # how much sets differ in the labels that they make the model choose
    own_label_effect: Normal = (0.5, 0.3)  # how far a demo draws answers to its own label. In some models it repels.
    margin_width: float = 0.25  # a win or a loss by less than about this many SDs of the margins is partly luck


PRIORS = Priors()

UNEVEN = Priors(
    uneven_labels=True,
    most_changes=4,
    fewest_demos=6,
    most_demos=(16, 16),
    demo_cost=0.0005,
    first_round_items=4,
    coverage_effect=(0.0, 0.25),
)
"""For a few labels. A model gives a label more often the more demos have it, so uneven shares can undo its bias."""
