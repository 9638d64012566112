"""Mixup and CutMix, against torchvision's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import ks_2samp
from torchvision.transforms import v2

from tzoo import TzooError
from tzoo.tasks.classification import Classification
from tzoo.tasks.mixing import mixed

BOTH = {"task.mixup": 0.8, "task.cutmix": 1.0}


def test_each_pair_is_mixed_as_torchvision_mixes_it(case):
    it, kinds = case("images", BOTH), set()
    for seed in range(6):
        batch = it.batch(range(7), "train", seed)
        ours = mixed(batch, 2)
        for pair in (slice(0, 2), slice(2, 4), slice(4, 6), slice(6, 7)):
            blend, ((top, bottom), (left, right)) = (
                batch[key][pair.start].tolist() for key in ("blend", "boxes")
            )
            images, labels = batch["pixel_values"][pair], batch["targets"][pair]
            kept = 1 - (bottom - top) * (right - left) / 64
            draws = {"lam": blend, "box": (left, top, right, bottom), "lam_adjusted": kept}
            draws |= {"labels": labels, "batch_size": len(labels)}
            kinds.add(kind := v2.CutMix if blend == 1 else v2.MixUp)
            expected = [kind(num_classes=2).transform(each, draws) for each in (images, labels)]
            torch.testing.assert_close(
                [ours["pixel_values"][pair], ours["targets"][pair]], expected
            )
    assert len(kinds) == 2


@pytest.mark.parametrize(("option", "kind"), [("mixup", v2.MixUp), ("cutmix", v2.CutMix)])
def test_the_shares_are_distributed_as_torchvisions(option, kind):
    pairs, image = 1500, torch.zeros(1, 1, 12, 12)
    batch = {
        "pixel_values": image.repeat(2 * pairs, 1, 1, 1),
        "targets": torch.arange(2).repeat(pairs),
    }
    batch |= Classification(**{option: 0.4})._draws(np.arange(2 * pairs), 12)
    torch.manual_seed(0)
    draws = [kind(alpha=0.4).make_params([image]) for _ in range(pairs)]
    theirs = [it.get("lam", it.get("lam_adjusted")) for it in draws]
    ours = mixed(batch, 2)["targets"][::2, 0].double()
    assert ks_2samp(ours.round(decimals=4), np.round(theirs, 4)).pvalue > 0.01


def test_the_loss_weighs_both_labels_in_training_only(case):
    it = case("images", BOTH | {"task.label_smoothing": 0.1})
    batch = it.batch(range(6), "train")
    blended = mixed(batch, 2)
    logits, shares = it.model(blended["pixel_values"]), blended["targets"]
    assert ((shares > 0) & (shares < 1)).any()
    expected = sum(
        shares[:, label]
        @ F.cross_entropy(logits, torch.full((6,), label), reduction="none", label_smoothing=0.1)
        for label in (0, 1)
    )
    torch.testing.assert_close(it.task.loss(it.model, batch, None), expected)
    assert it.records(it.rows) == case("images").records(it.rows)


def test_what_cannot_be_mixed_is_refused(case):
    with pytest.raises(TzooError, match=r"task\.mixup: only images"):
        case("classification", BOTH)
    with pytest.raises(TzooError, match=r"train\.batch_size: the task mixes 2"):
        case("images", BOTH | {"train.batch_size": 1})
