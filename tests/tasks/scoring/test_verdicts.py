import numpy as np
import pytest

from lossbook.tasks.scoring.verdicts import Builds, student, verdicts

UNCLEAR = "no clear difference"


def simulated(random, recipes, *, units=12, by_recipe=0.001, by_model=0.005):
    """Verdicts on recipes given as (true KL, spread over seeds, seeds); no seeds means no calibration.

    Units differ in length and are skewed in difficulty, and each recipe and each model has its own luck on each.
    """
    tokens, hardness = random.integers(20, 500, units).astype(float), random.lognormal(0, 0.5, units)
    builds = []
    for mean, spread, seeds in recipes:
        kl = tokens * hardness * random.normal(mean, spread, (seeds or 1, 1)) * random.lognormal(0, by_recipe, units)
        kl *= random.lognormal(0, by_model, kl.shape)
        builds.append(Builds(kl.sum(1) / tokens.sum(), kl.mean(0), is_calibrated=seeds > 0))
    return [one["verdict"] for one in verdicts(builds, tokens)]


@pytest.mark.parametrize(
    ("recipes", "noise"),
    [
        ([(0.18, 0.01, 2)] * 2, {}),
        ([(0.18, 0.01, 5)] * 2, {}),
        ([(0.18, 0.01, 3)] * 5, {}),
        ([(0.18, 0.02, 2), (0.18, 0.002, 2), (0.18, 0.002, 2)], {}),
        ([(0.18, 0.02, 2), (0.18, 0.002, 6)], {}),
        ([(0.18, 0.01, 3), (0.18, 0, 0)], {}),
        ([(0.18, 0.0, 3)] * 2, {"by_recipe": 0.05, "units": 40}),
        ([(0.18, 0.003, 3)] * 3, {"by_recipe": 0.05, "by_model": 0.1}),
    ],
    ids=["two seeds", "five seeds", "five recipes", "one is noisy", "fewer seeds", "none", "text", "seeds and text"],
)
def test_equal_recipes_are_told_apart_at_most_one_time_in_twenty(recipes, noise):
    random = np.random.default_rng(0)
    told_apart = [set(simulated(random, recipes, **noise)) != {UNCLEAR} for _ in range(400)]
    assert np.mean(told_apart) <= 0.05


def test_the_gain_of_calibrating_at_all_is_found_with_three_seeds():
    random = np.random.default_rng(0)
    found = [simulated(random, [(0.242, 0, 0), *[(0.18, 0.003, 3)] * 3], units=40) for _ in range(100)]
    assert np.mean([one == ["worse", UNCLEAR, UNCLEAR, UNCLEAR] for one in found]) > 0.9


def test_the_best_recipe_is_clearly_ahead_of_every_other():
    random = np.random.default_rng(0)
    assert simulated(random, [(0.3, 0.002, 3), (0.1, 0.002, 3), (0.4, 0, 0)]) == ["worse", "best", "worse"]
    assert simulated(random, [(0.1, 0.002, 3)]) == [UNCLEAR]


def test_one_seed_or_one_unit_names_no_winner_however_large_the_gap():
    random = np.random.default_rng(0)
    assert simulated(random, [(0.9, 0, 0), (0.5, 0, 1), (0.1, 0, 1)]) == [UNCLEAR] * 3
    assert simulated(random, [(0.5, 0.001, 3), (0.1, 0.001, 3)], units=1) == [UNCLEAR] * 2
    assert simulated(random, [(0.9, 0, 0), (0.5, 0, 1), (0.1, 0.001, 3)]) == ["worse", UNCLEAR, UNCLEAR]


def test_no_recipe_is_the_best_while_a_rival_is_absent():
    tokens = np.full(4, 10.0)
    builds = [Builds(np.array([kl, kl + 0.001, kl - 0.001]), tokens * kl) for kl in (0.1, 0.5)]
    assert [one["verdict"] for one in verdicts(builds, tokens)] == ["best", "worse"]
    good, bad = verdicts(builds, tokens, absent=1)
    assert (good["verdict"], bad["verdict"]) == (UNCLEAR, "worse")
    assert good["kl_sd"] == pytest.approx(0.001)
    assert good["kl_high"] - good["kl_mean"] == pytest.approx(student(4, 0.05) * 0.001 / 3**0.5)


@pytest.mark.parametrize(
    ("freedom", "error", "tabled"),
    [(1, 0.05, 12.706), (2, 0.05, 4.303), (1, 0.002, 318.31), (10, 0.01, 3.169), (40, 0.001, 3.551), (1e6, 0.05, 1.96)],
)
def test_quantiles_of_t_agree_with_the_tables(freedom, error, tabled):
    assert student(freedom, error) == pytest.approx(tabled, rel=1e-3)
