import numpy as np
import pytest

from dataservice.sampling.by_class import ClassBalancedSampler, PKSampler
from dataservice.sampling.samplers import RandomSampler, SubsetSampler
from dataservice_client.errors import ConfigError

LABELS = np.array([7] * 90 + [-1] * 8 + [3] * 2)


def test_pk_repeats_a_sample_only_when_its_class_is_too_small():
    sampler = PKSampler(4, shuffle=True, labels=LABELS)
    epochs = [np.reshape(list(sampler), (3, 4)) for _ in range(60)]
    for groups in epochs:
        assert {LABELS[group[0]]: len(set(group)) for group in groups} == {7: 4, -1: 4, 3: 2}
        assert (LABELS[groups] == LABELS[groups[:, :1]]).all()
    assert len({tuple(LABELS[groups[:, 0]]) for groups in epochs}) == 6


def test_balancing_gives_each_class_once_a_round_and_uses_a_class_up_before_repeating(plan, order):
    drawn = np.array(order(plan(100, ClassBalancedSampler(270), labels=LABELS)))
    assert (np.sort(LABELS[drawn].reshape(-1, 3)) == [-1, 3, 7]).all()
    assert sorted(drawn[LABELS[drawn] == 7]) == list(range(90))
    assert (np.sort(drawn[LABELS[drawn] == -1][:88].reshape(-1, 8)) == np.arange(90, 98)).all()


def test_classes_may_be_text(plan, order):
    assert order(plan(3, PKSampler(2), labels=["b", "c", "a"])) == [2, 2, 0, 0, 1, 1]


def test_a_parent_sees_the_classes_of_its_childs_output(plan, order):
    assert order(plan(100, PKSampler(1, child=SubsetSampler([5, 99, 91])), labels=LABELS)) == [91, 99, 5]


def test_the_length_holds_when_a_random_child_misses_a_class(plan, order):
    made = plan(100, PKSampler(2, shuffle=True, child=RandomSampler(num_samples=20)), labels=LABELS)
    for epoch in range(30):
        pairs = LABELS[order(made, epoch)].reshape(made.length // 2, 2)
        assert (pairs[:, 0] == pairs[:, 1]).all()


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(None, "no column 'label'"), ([[0, 1]] * 2, "shape"), ([0], "shape"), ([None, "a"], "missing")],
)
def test_unusable_labels_fail_on_opening(labels, cause, plan):
    with pytest.raises(ConfigError, match=cause):
        plan(2, "ClassBalancedSampler", labels=labels)
