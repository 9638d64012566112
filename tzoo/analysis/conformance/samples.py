"""Inputs that any family can be called with, and how its outputs are compared."""

import math
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tzoo.core.errors import is_out_of_memory
from tzoo.models.base import Model

VOCABULARY = 31
TOLERANCE = 1e-5  # for float64 results; angles and users' statistics may still be float32
FLOAT32_ROUNDING = 1e-4


class Violation(Exception):
    """The property does not hold on `sample`."""

    def __init__(self, message: str, sample: "Sample | None" = None, length: int = 0) -> None:
        super().__init__(message)
        self.sample = sample
        self.length = length
        """The sample's length, if the property used another length than it was given."""

    @property
    def explanation(self) -> str:
        """The message, and where the block raised an error if it did."""
        if not (error := self.__cause__):
            return str(self)
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if "torch" not in Path(frame.filename).parts][-1]
        return f"{self} {type(error).__name__} at {last.filename}:{last.lineno}: {error}"

    @property
    def fault(self) -> str:
        """The message without its numbers, to tell whether two failures are the same."""
        return re.sub(r"[\d.]+", "", str(self))


class Unavailable(Exception):
    """The property cannot be checked on this machine, or with these options."""


class Inapplicable(Exception):
    """The property says nothing about such a model."""


def violation_in(test: Callable[[], object]) -> Violation | None:
    try:
        test()
    except (Inapplicable, Unavailable):
        raise
    except Exception as error:  # a user's block may raise anything
        violation = error if isinstance(error, Violation) else Violation("It raised")
        if violation is not error:
            violation.__cause__ = error
        if (cause := violation.__cause__) and is_out_of_memory(cause):
            raise cause from None  # that is no fault of the block's
        return violation
    return None


def grid_of(length: int) -> tuple[int, int]:
    """Rows and columns for at least `length` patches. Large images grow only downwards."""
    columns = min(math.isqrt(length), 16)
    return -(-length // columns), columns


@dataclass(frozen=True)
class Sample:
    """A test input of token ids or pixels.

    `source` is the image for a dual encoder. For seq2seq it is the encoder's input, which is padded
    and packed like the target.
    """

    values: Tensor
    segments: Tensor
    """(batch, length): numbers the documents of a row from 1; padding is 0."""
    source: "Sample | None" = None
    marks_globals: bool = False
    """Each id 0 is a global token, so that a document keeps its own when it is moved."""

    @classmethod
    def draw(cls, options: Any, segments: Tensor, marks_globals: bool = False) -> "Sample":
        generator = torch.Generator().manual_seed(0)
        if options.interface == "vit":
            size = (side * options.patch_size for side in grid_of(segments.shape[1]))
            pixels = torch.randn(len(segments), options.channels or 3, *size, generator=generator)
            return cls(pixels, torch.ones_like(segments[:, :1]))

        def ids(layout: Tensor) -> Tensor:
            return torch.randint(VOCABULARY, layout.T.shape, generator=generator).T.contiguous()

        if options.interface == "dual_encoder":
            image = cls.draw(options.image_tower, segments)
            return cls(ids(segments), segments, image, marks_globals)
        if options.interface != "seq2seq":
            return cls(ids(segments), segments, None, marks_globals)
        longer = torch.cat([segments[:, :1], segments], 1)
        return cls(ids(segments), segments, cls(ids(longer), longer, None, marks_globals))

    @property
    def arguments(self) -> dict[str, Tensor]:
        if self.values.is_floating_point():
            return {"pixel_values": self.values}
        own = {"input_ids": self.values}
        if self.segments.max() > 1:
            own["segment_ids"] = self.segments
        elif not self.segments.all():
            own["attention_mask"] = self.segments
        if self.marks_globals:
            own["global_attention_mask"] = (self.values == 0).long()
        if self.source is None:
            return own
        if self.source.values.is_floating_point():
            return self.source.arguments | own
        return self.source.arguments | {f"decoder_{name}": value for name, value in own.items()}

    def rows(self, index: Any) -> "Sample":
        source = self.source and self.source.rows(index)
        return replace(
            self, values=self.values[index], segments=self.segments[index], source=source
        )

    def columns(self, index: Any) -> "Sample":
        """Selects some token columns, and keeps the whole source."""
        return replace(self, values=self.values[:, index], segments=self.segments[:, index])

    def alone(self, row: int, document: int) -> "Sample":
        """One document, without its padding or neighbours."""
        one = self.rows([row])
        if one.values.is_floating_point():
            return one
        one = one.columns(self.segments[row] == document)
        source = self.source and self.source.alone(row, document)
        return replace(one, segments=torch.ones_like(one.segments), source=source)

    def changed(self, where: Tensor) -> "Sample":
        """With other ids, or other images, where `where` is true."""
        if self.values.is_floating_point():
            return replace(self, values=self.values.where(~where[..., None, None], 1 - self.values))
        return replace(self, values=(self.values + 7 * where) % VOCABULARY)

    def changed_around(self, row: int, document: int) -> "Sample":
        """With everything changed but one document."""
        others = (self.segments != document) | (torch.arange(len(self.segments)) != row)[:, None]
        source = self.source and self.source.changed_around(row, document)
        return replace(self.changed(others), source=source)

    def run(self, model: Model, **keywords: Any) -> Tensor:
        device = next(model.parameters()).device
        arguments = {name: value.to(device) for name, value in self.arguments.items()}
        if model.predicts == "pixels":  # such a head is there to fill gaps
            patches = self.values[0, 0].numel() // model.options.patch_size**2  # type: ignore[attr-defined]
            shown = torch.arange(0, patches, 2, device=device)
            arguments["visible"] = shown.expand(len(self.values), -1)
        try:
            if model.options.interface == "dual_encoder":  # its logits have a column for each row
                return torch.cat(model(**arguments, **keywords, factors=True), -1).cpu()
            return model(**arguments, **keywords).cpu()
        except Exception as error:
            raise Violation("It raised", self) from error

    def real(self, output: Tensor) -> Tensor:
        """Which vectors of `output` belong to a document."""
        by_token = output.ndim == 3
        real = self.segments > 0
        return (real if by_token else real.any(1)).expand(output.shape[:-1])

    def differentiate(self, model: Model) -> tuple[Tensor, dict[str, Tensor | None]]:
        """The output, and the gradients of a fixed random sum of it and of any aux_losses."""
        aux_losses: list[Any] = []
        output = self.run(model, aux_losses=aux_losses)
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        loss = (output * weights * self.real(output)[..., None]).sum()
        loss = loss + sum(aux_loss.share(aux_loss.totals).cpu() for aux_loss in aux_losses)
        model.zero_grad()
        try:
            loss.backward()
        except Exception as error:
            raise Violation("Its backward pass raised", self) from error
        trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        for name, values in {"the output": output, **trained}.items():
            if values is not None and not values.isfinite().all():
                what = f"The gradient of {name}" if name in trained else "The output"
                raise Violation(f"{what} is not finite.", self)
        return output.detach(), trained

    def expect(
        self,
        got: Tensor,
        wanted: Tensor,
        claim: str,
        where: Tensor | None = None,
        tolerance: float = TOLERANCE,
    ) -> None:
        """Unless the outputs agree, raises `Violation` with `claim` and where they differ."""
        errors = (got - wanted).abs().amax(-1)
        if wanted.dtype == torch.float32:
            tolerance = max(tolerance, FLOAT32_ROUNDING)
        wrong = ~(errors <= tolerance * wanted.abs().max().clamp(min=1))
        if len(places := (wrong & (self.real(got) if where is None else where)).nonzero()):
            place = ", ".join(map("{} {}".format, ("row", "token"), places[0].tolist()))
            raise Violation(f"{claim}: by {errors[*places[0]]:.2g} at {place}.", self)


def unpadded(length: int, rows: int = 1) -> Tensor:
    return torch.ones(rows, length, dtype=torch.long)


def padded(length: int) -> Tensor:
    """Two rows, padded on the left and on the right."""
    index = torch.arange(length)
    return torch.stack([index >= (length + 1) // 3, index < (3 * length + 2) // 4]).long()


def packed(length: int) -> Tensor:
    """One row of up to three unequal documents, and then padding."""
    index = torch.arange(length)[None]
    segments = 1 + (index > 0.55 * (length - 1)) + (index > 0.55 * (length - 1) + 1)
    return segments * (index < length - length // 8)
