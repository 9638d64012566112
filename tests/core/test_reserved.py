import pytest
import torch
from torch import nn

import tzoo
from tzoo.core import registry
from tzoo.core.reserved import is_reserved


class Scaled(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(dim))

    def forward(self, x):
        return x * self.gain


def test_a_users_name_outlives_a_new_built_in_one(tmp_path, caplog):
    tzoo.register("attention", "shifted_window", Scaled)
    assert "replaces the built-in attention" in caplog.text
    model = tzoo.build("decoder", vocab_size=5, dim=8, depth=1, attention="shifted_window").eval()
    tzoo.save(model, tmp_path / "model")
    loaded, ids = tzoo.load(tmp_path / "model"), torch.tensor([[1, 2]])
    assert any(isinstance(module, Scaled) for module in loaded.modules())
    torch.testing.assert_close(loaded(ids), model(ids))


def test_two_of_a_users_files_cannot_share_such_a_name(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.yaml").write_text("modifier:\n  sinks: {target: 'a:B'}")
    tzoo.add_registry(tmp_path / "a.yaml")
    with pytest.raises(tzoo.TzooError, match=r"b.yaml:2: 'sinks' is taken at .*a.yaml"):
        tzoo.add_registry(tmp_path / "b.yaml")


@pytest.mark.parametrize("family", ["decoder", "encoder", "seq2seq", "vit"])
def test_no_default_can_be_replaced(family):
    options = registry.entries("model")[family].load()()
    assert all(is_reserved(part.kind, part.entry().name) for part in options.parts())
