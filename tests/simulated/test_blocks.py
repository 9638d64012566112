"""Every registered block and model on the simulated device."""

import pytest
import torch

import tzoo
from tests.simulated import CUDA, watch, without_the_device
from tzoo.analysis.conformance.subjects import BLOCK_KINDS, subjects_of
from tzoo.core import registry
from tzoo.ops.host import upload

LENGTH = 70
ENTRIES = [
    (kind, name) for kind in BLOCK_KINDS for name in registry.entries(kind) if kind != "init"
]


def cases(kind, name):
    """The first family that takes it reads every layout of tokens, and the last one layout."""
    subjects = subjects_of(registry.entries(kind)[name], {}, LENGTH)
    alike = [subject for subject in subjects if subject.shrunk == subjects[0].shrunk]
    for subject in dict.fromkeys([alike[0], alike[-1]]):
        samples = [*subject.variety(LENGTH)]
        yield subject.sized(LENGTH), samples if subject is alike[0] else samples[-1:]


def run(model, sample, device, aux_losses=None):
    inputs = {key: upload(value, device) for key, value in sample.arguments.items()}
    return model(**inputs, aux_losses=aux_losses)


@pytest.mark.simulated
@pytest.mark.parametrize(("kind", "name"), ENTRIES)
def test_a_block_never_waits_in_a_forward_and_backward_pass(kind, name):
    with without_the_device():
        models = [(it, tzoo.build(it, dropout=0.1), samples) for it, samples in cases(kind, name)]
    for document, model, samples in models:
        model.cuda().train()
        with watch() as seen:
            for sample in samples:
                with torch.autocast("cuda", torch.bfloat16):
                    out = run(model, sample, CUDA, aux_losses := [])
                sum((it.share(it.totals) for it in aux_losses), out.float().mean()).backward()
        assert not seen.syncs, document
        assert not any(call.keyless_rows for call in seen.attention), document
        assert not any(call.masked and call.backend == "cudnn" for call in seen.attention)
        assert torch.float64 not in seen.dtypes, document  # which Apple's GPU lacks
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        assert torch.nn.utils.get_total_norm(gradients).isfinite(), document
