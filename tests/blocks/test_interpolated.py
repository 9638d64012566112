import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import tzoo

SIZES = {"dim": 8, "depth": 1, "heads": 2, "image_size": 6, "patch_size": 2, "init.std": 1}
sides = st.integers(1, 9)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(grid=sides, rows=sides, columns=sides, cls=st.booleans())
@torch.no_grad()
def test_the_offsets_are_the_bicubic_resampling_of_the_table(grid, rows, columns, cls):
    position = {"type": "interpolated", "grid": grid}
    model, found = tzoo.build("vit", position=position, cls_token=cls, **SIZES), []
    model.stack.position.register_forward_hook(lambda _, given, x: found.append(x - given[0]))
    model(torch.zeros(1, 3, 2 * rows, 2 * columns))
    table = model.stack.position.table.weight
    image = F.interpolate(
        table[int(cls) :].T.view(1, 8, grid, grid), (rows, columns), mode="bicubic"
    )
    expected = torch.cat([table[: int(cls)], image.flatten(2)[0].T])
    torch.testing.assert_close(found[0][0], expected, rtol=0, atol=2e-5)


def test_another_image_size_or_no_cls_token_keeps_the_grid(tmp_path):
    model = tzoo.build("vit", position={"type": "interpolated", "grid": 4}, **SIZES)
    tzoo.save(model, tmp_path)
    changed = tzoo.load(tmp_path, image_size=10, cls_token=False)
    assert changed.stack.position.table.weight.equal(model.stack.position.table.weight[1:])
