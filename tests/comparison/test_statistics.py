"""Intervals and verdicts, on the simulated scores of experiments/verdicts.py."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tzoo.comparison.grid_extension import beyond
from tzoo.comparison.looks import FIRST_SHARE, InterimAnalysis, nominal_error
from tzoo.comparison.statistics import Estimate, SeedScores, pareto_front
from tzoo.comparison.verdicts import Judge
from tzoo.core.options import choose
from tzoo.core.shipped import ROOT
from tzoo.tasks.base import by_row
from tzoo.tasks.intervals import influence

study = SimpleNamespace(**runpy.run_path(str(ROOT / "experiments/verdicts.py")))


def fixed(seeds, **options):
    return Judge(True, [InterimAnalysis(seeds, seeds)], **options)


def exact(differences):
    """Scores on an endless held-out sample."""
    return SeedScores(np.array(differences, float), np.zeros((len(differences), 60)))


def scored(right, trained=False):
    found = influence(choose("metric", "accuracy"), by_row(correct=right, count=[1] * len(right)))
    return SeedScores.of([found.value], [found], trained)


def disputing(first_only, second_only, examples=60, both=40, **options):
    """The difference of two models that disagree on so many examples."""
    first, second = np.zeros((2, examples), int)
    first[: both + first_only] = second[:both] = 1
    second[examples - second_only :] = 1
    return study.against_first([scored(second, **options), scored(first, **options)])


def sampling_error(rate, experiments):
    return 3 * np.sqrt(rate * (1 - rate) / experiments)


@given(st.integers(0, 2**32), st.integers(2, 12), st.integers(1, 30))
def test_on_an_endless_sample_the_interval_is_scipys_paired_one(seed, seeds, comparisons):
    scores, baseline = np.random.default_rng(seed).normal(size=(2, seeds))
    found = fixed(seeds).interval(exact(scores - baseline), comparisons)
    level = 1 - FIRST_SHARE * 0.05 / comparisons
    expected = stats.ttest_rel(scores, baseline).confidence_interval(level)
    assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_53_and_51_of_60_are_not_called_different():
    (found,) = fixed(1).decide(disputing(2, 0, both=51))
    assert found.verdict == "inconclusive"
    assert found.difference.low < -0.03 and found.difference.high > 0.1
    assert (found.noise.dominant, found.noise.units, found.stopped) == ("sample", 60, "sample")


def test_few_disputed_examples_name_a_winner_about_where_mcnemars_exact_test_does():
    for wins, losses in np.ndindex(13, 8):
        p = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1
        (found,) = fixed(1).decide(disputing(wins, losses))
        if not 0.015 < p < 0.05:
            assert (found.verdict != "inconclusive") == (p < 0.05), (wins, losses)


def test_on_sixty_examples_a_verdict_takes_seven_wins_to_none():
    verdicts = [fixed(1).decide(disputing(wins, 0))[0].verdict for wins in (6, 7)]
    assert verdicts[0] == "inconclusive" != verdicts[1]


def test_keeping_only_the_most_promising_of_nine_equal_challengers_makes_no_winner():
    random, forgetting, remembering = np.random.default_rng(0), 0, 0
    for _ in range(400):
        baseline, *others = random.normal(size=(10, 3))
        best = exact(max(others - baseline, key=lambda it: it.mean() / it.std()))
        forgetting += fixed(3).decide([best])[0].verdict == "better"
        remembering += fixed(3).decide([best], dropped=8)[0].verdict == "better"
    assert remembering / 400 < 0.035 and forgetting / 400 > 0.1


@pytest.mark.parametrize(("examples", "verdict"), [(60, "inconclusive"), (900, "equivalent")])
def test_models_that_never_disagree_are_equivalent_only_on_enough_examples(examples, verdict):
    assert fixed(1, margin=0.01).decide(disputing(0, 0, examples))[0].verdict == verdict


def test_one_seed_of_a_trained_model_gives_an_interval_but_no_verdict():
    (found,) = fixed(1).decide(disputing(20, 0, trained=True))
    assert found.difference.low > 0
    assert (found.verdict, found.noise.seeds) == (None, None)


def test_the_two_variances_are_those_of_a_two_way_analysis_of_variance():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(5, 1)) + 3 * rng.normal(size=40) + rng.normal(size=(5, 40))
    spread = study.from_means(means[None])[0].spread(5)
    residuals = means - means.mean(0) - means.mean(1, keepdims=True) + means.mean()
    interaction = (residuals**2).sum() / (4 * 39) / means.size
    assert spread.interaction == pytest.approx(interaction)
    assert spread.between_seeds == pytest.approx(means.mean(1).var(ddof=1) / 5)
    assert spread.sample == pytest.approx(means.mean(0).var(ddof=1) / 40 - interaction)


@pytest.mark.parametrize(("error", "first", "last"), [(0.05, 3, 20), (0.01, 3, 10), (0.1, 6, 40)])
def test_the_boundary_errs_as_often_as_stated(error, first, last):
    draws, n = np.random.default_rng(1).normal(size=(60_000, last)), np.arange(first, last + 1)
    means, squares = (each.cumsum(1)[:, first - 1 :] / n for each in (draws, draws**2))
    t = abs(means) / np.sqrt((squares - means**2) / (n - 1))
    rate = (t > stats.t.isf(nominal_error(error, first, last) / 2, n - 1)).any(1).mean()
    assert rate == pytest.approx(error, abs=sampling_error(error, len(draws)) + 0.03 * error)


@pytest.mark.parametrize("began_auto", [False, True])
def test_all_reruns_together_spend_no_more_than_the_whole_error_rate(began_auto):
    assert 0.999 < sum(InterimAnalysis(n, n, n, began_auto).share for n in range(1, 10_000)) <= 1


@pytest.mark.parametrize(
    ("world", "design", "variants", "examples"),
    [
        ("loss, seeds dominate", "2 seeds", 2, 10_020),
        ("loss, seeds dominate", "reruns", 6, 600),
        ("loss, sample dominates", "20 seeds", 2, 60),
        ("loss, sample dominates", "auto", 2, 600),
        ("loss, unequal variances", "3 seeds", 10, 600),
        ("accuracy, 3% disputed", "5 seeds", 5, 60),
    ],
)
def test_equal_variants_give_a_winner_in_at_most_one_experiment_of_twenty(
    world, design, variants, examples
):
    rate = study.false_winners(study.WORLDS[world], study.DESIGNS[design], variants, examples, 400)
    assert rate <= 0.05 + sampling_error(0.05, 400)


@pytest.mark.slow
@pytest.mark.parametrize("world", study.WORLDS)
@pytest.mark.parametrize("design", study.DESIGNS)
def test_false_winners_are_rare_at_every_size(world, design):
    for size in [(2, 60), (5, 10_020), (10, 600)]:
        rate = study.false_winners(study.WORLDS[world], study.DESIGNS[design], *size, 1000)
        assert rate <= 0.05 + sampling_error(0.05, 1000)


def test_a_variant_at_the_margin_is_seldom_called_equivalent():
    rng, draw = np.random.default_rng(2), study.losses(0.1)
    verdicts = []
    for _ in range(1000):
        (equal,) = study.against_first(draw(rng, 2, 5, 600))
        shifted = SeedScores(equal.values + 0.3, equal.parts)
        verdicts.append(fixed(5, margin=0.3).decide([shifted])[0].verdict)
    assert 0 < verdicts.count("equivalent") <= 25 + 1000 * sampling_error(0.025, 1000)


def test_auto_settles_five_challengers_with_half_the_trials_and_no_less_power():
    trials, power, _ = study.measure(study.auto, study.normal_noise(0), study.MIX, 600)
    fixed_power = stats.nct.sf(stats.t.isf(0.025 / 5, 15), 15, 4)  # 16 seeds each: 96 trials
    assert trials <= 48 and power >= fixed_power


def test_a_difference_that_is_found_frees_its_share_for_the_others():
    weak, strong = exact([1.5, 2, 2.5]), exact([100, 101, 102])
    assert fixed(3).decide([weak, exact([-1, 0, 1])])[0].verdict == "inconclusive"
    found = fixed(3).decide([weak, strong])[0]
    assert found.verdict == "better" and found.difference.low > 0


@pytest.mark.parametrize(("fourth", "verdict"), [(3, "better"), (-9, "inconclusive")])
def test_a_verdict_stands_on_a_rerun_unless_the_new_seeds_speak_against_it(fourth, verdict):
    judge = Judge(True, [InterimAnalysis(3, 3), InterimAnalysis(4, 4, 2)])
    assert judge.decide([exact([1.5, 2, 2.5, fourth])])[0].verdict == verdict


def test_auto_stops_when_the_sample_is_too_small_and_says_how_much_more_would_do():
    rng = np.random.default_rng(3)
    examples = rng.normal(size=60)
    means = 0.1 + examples - examples.mean() + 0.001 * rng.normal(size=(1, 3, 1))
    (evidence,) = study.from_means(means)
    judge = Judge(True, study.DESIGNS["auto"])
    (found,) = judge.decide([evidence])
    assert (found.stopped, found.wanted, found.noise.dominant) == ("sample", None, "sample")
    seeds, factor = judge.remedy(evidence, 1)
    assert seeds is None
    assert 1 <= factor / ((2.8 * examples.std() / 0.1) ** 2 / 60) < 2
    assert judge.decide([exact([-1, 0.5, 2])])[0].wanted == 4


@pytest.mark.parametrize(("mean", "margin"), [(0.8, None), (0.0, 1.0)])
def test_the_seeds_needed_give_a_verdict_four_times_in_five_on_a_rerun(mean, margin):
    seeds, _ = fixed(3, margin=margin).remedy(exact(mean + np.array([-1, 0, 1])), 1)
    rerun = Judge(True, [InterimAnalysis(3, 3), InterimAnalysis(seeds, seeds, 2)], margin=margin)
    drawn = np.random.default_rng(0).normal(mean, 1, (600, seeds))
    rate = np.mean([rerun.decide([exact(each)])[0].verdict != "inconclusive" for each in drawn])
    assert 0.74 < rate < 0.9


def test_nothing_finds_a_difference_of_zero_without_a_margin():
    assert fixed(3).remedy(exact([-1, 0, 1]), 1) == (None, None)


@pytest.mark.parametrize(
    ("low", "high", "margin", "if_lower_is_better", "if_higher_is_better"),
    [
        (-3, -1, None, "better", "worse"),
        (1, 3, None, "worse", "better"),
        (-1, 3, None, "inconclusive", "inconclusive"),
        (-1, 3, 2, "inconclusive", "inconclusive"),
        (1, 3, 2, "worse", "better"),
        (-1, 1, 2, "equivalent", "equivalent"),
        (0.5, 1, 2, "equivalent", "equivalent"),
    ],
)
def test_verdicts_follow_the_interval(low, high, margin, if_lower_is_better, if_higher_is_better):
    difference = Estimate((low + high) / 2, low, high)
    assert Judge(False, [], margin=margin).verdict(difference) == if_lower_is_better
    assert Judge(True, [], margin=margin).verdict(difference) == if_higher_is_better


@pytest.mark.parametrize(
    ("edge", "tried", "expected"),
    [
        (0.01, [0.001, 0.01], 0.1),
        (0.001, [0.001, 0.002, 0.1], 0.0005),
        (64, [16, 32, 64], 128),
        (4, [4, 5], 3),
        (0.1, [0, 0.1], 0.2),
        (0.99, [0.9, 0.99], 0.999),
    ],
)
def test_a_search_widens_by_the_step_that_led_to_its_edge(edge, tried, expected):
    found = beyond(edge, tried)
    assert (found, type(found)) == (expected, type(expected))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=12))
def test_the_pareto_front_holds_exactly_the_undominated_points(points):
    expected = {
        index
        for index, (cost, loss) in enumerate(points)
        if not any(c <= cost and q <= loss and (c, q) != (cost, loss) for c, q in points)
    }
    assert set(pareto_front(*zip(*points, strict=True))) == expected
