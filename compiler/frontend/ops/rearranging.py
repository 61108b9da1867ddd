"""The ops of both frontends that rearrange a whole tensor: flips, rolls, borders and shuffles."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from compiler.errors import ArgumentTypeError, ShapeError
from compiler.frontend.ops import lengths as n
from compiler.frontend.ops.elementwise import Handle
from compiler.frontend.ops.movement import MovementOps, Size, spread
from compiler.ir.building import counting, looked_up, pointwise
from compiler.ir.domain import position, positions
from compiler.ir.graph import Amount
from compiler.ir.ops.views import TO_THE_END
from compiler.ir.sizes import ceil_div, equal, is_size

_WHOLE: list[Amount] = [0, TO_THE_END, 1]  # the bounds of a slice


class RearrangingOps(MovementOps[Handle]):
    def stack(self, tensors: Sequence[Handle], dim: int = 0) -> Handle:
        if not isinstance(tensors, Sequence) or not tensors:
            raise ArgumentTypeError("stack takes a list of one or more tensors")
        rank = self._tensor("stack", tensors[0]).rank + 1
        place = position(dim, rank)
        return self.cat(
            [self.broadcast(each, [n == place for n in range(rank)]) for each in tensors], place
        )

    def split(
        self, arg: Handle, split_size_or_sections: int | Sequence[Size[Handle]], dim: int = 0
    ) -> tuple[Handle, ...]:
        """Views of the parts with these lengths, or with one length and a last that may be less."""
        tensor, given = self._tensor("split", arg), split_size_or_sections
        place = position(dim, tensor.rank)
        size, lengths = (
            n.length_of(tensor, place),
            self._amounts(given if isinstance(given, Sequence) else [given]),
        )
        if not isinstance(given, Sequence):
            if not (is_size(size) and is_size(lengths[0]) and lengths[0] > 0):
                raise ShapeError(
                    "split by one length needs it above 0, and the axis's size known: give a list"
                )
            lengths *= max(int(ceil_div(size, lengths[0])), 1)
        ends = list(itertools.accumulate([0, *lengths], n.plus))
        if (
            isinstance(given, Sequence)
            and is_size(size)
            and is_size(ends[-1])
            and not equal(ends[-1], size)
        ):
            raise ShapeError(f"split's lengths add up to {ends[-1]}, and its axis has {size}")
        before, after = _WHOLE * place, _WHOLE * (tensor.rank - 1 - place)
        return tuple(
            self._move("slice", arg, amounts=[*before, *own, 1, *after])
            for own in itertools.pairwise(ends)
        )

    def flip(self, arg: Handle, dims: int | Sequence[int]) -> Handle:
        rank = self._tensor("flip", arg).rank
        places = positions(spread([dims]), max(rank, 1))
        return self._move("flip", arg, sorted(places)) if rank and places else self.set(arg)

    def roll(
        self,
        arg: Handle,
        shifts: Size[Handle] | Sequence[Size[Handle]],
        dims: int | Sequence[int] = (),
    ) -> Handle:
        """Moves the elements along each of `dims`, round its end. With none, as if it were flat."""
        tensor, steps, axes = self._tensor("roll", arg), spread([shifts]), spread([dims])
        sizes = [n.length_of(tensor, dim) for dim in range(tensor.rank)]
        if not axes and len(steps) == 1:
            flat = self._move("reshape", arg, amounts=[n.product(sizes)])
            return self._move("reshape", self.roll(flat, shifts, 0), amounts=sizes)
        if len(steps) != len(axes):
            raise ShapeError(f"roll got {len(steps)} shifts for {len(axes)} axes")
        for shift, dim in zip(steps, axes, strict=True):
            place = position(dim, tensor.rank)
            size = sizes[place]
            seam = n.minus(size, n.rest(self._amount(shift), n.greater(size, 1)))
            parts = []
            for ends in ([seam, TO_THE_END, 1], [0, seam, 1]):
                bounds = (ends if axis == place else _WHOLE for axis in range(tensor.rank))
                parts.append(self._move("slice", arg, amounts=[b for each in bounds for b in each]))
            arg = self.cat(parts, place)
        return arg

    def reflection_pad(self, arg: Handle, pad_widths: Sequence[Size[Handle]]) -> Handle:
        """Pads with the tensor's mirror image, without its edge. Widths come as for `pad`."""
        return self._pad_from_itself("reflection_pad", arg, pad_widths)

    def replication_pad(self, arg: Handle, pad_widths: Sequence[Size[Handle]]) -> Handle:
        """Pads with copies of the tensor's edge."""
        return self._pad_from_itself("replication_pad", arg, pad_widths)

    def pixel_shuffle(self, arg: Handle, upscale_factor: int) -> Handle:
        """Moves groups of an image's channels into squares of pixels."""
        *batch, channels, height, width = self._image("pixel_shuffle", arg, upscale_factor)
        side, first = upscale_factor, len(batch) + 1
        shape = [*batch, kept := n.over(channels, side**2), side, side, height, width]
        squares = self.permute(
            self._move("reshape", arg, amounts=shape),
            [*range(first), *(first + k for k in (2, 0, 3, 1))],
        )
        return self._move(
            "reshape", squares, amounts=[*batch, kept, n.times(height, side), n.times(width, side)]
        )

    def pixel_unshuffle(self, arg: Handle, downscale_factor: int) -> Handle:
        *batch, channels, height, width = self._image("pixel_unshuffle", arg, downscale_factor)
        side, first = downscale_factor, len(batch) + 1
        shape = [
            *batch,
            channels,
            rows := n.over(height, side),
            side,
            columns := n.over(width, side),
            side,
        ]
        squares = self.permute(
            self._move("reshape", arg, amounts=shape),
            [*range(first), *(first + k for k in (1, 3, 0, 2))],
        )
        return self._move(
            "reshape", squares, amounts=[*batch, n.times(channels, side**2), rows, columns]
        )

    def _image(self, name: str, arg: Handle, factor: int) -> list[Amount]:
        """The sizes of a tensor that is to be shuffled."""
        image = self._tensor(name, arg)
        if image.rank < 3 or not is_size(factor) or factor < 1:
            raise ShapeError(
                f"{name} needs a tensor with 3 or more axes, and a factor of 1 or more"
            )
        return [n.length_of(image, dim) for dim in range(image.rank)]

    def _pad_from_itself(
        self, name: str, arg: Handle, pad_widths: Sequence[Size[Handle]]
    ) -> Handle:
        image, widths = self._stored(name, arg), self._amounts(pad_widths)
        if len(widths) % 2 or len(widths) > 2 * image.rank:
            raise ShapeError(f"{name} takes a pair of widths for each of up to {image.rank} axes")
        for dim, before, after in zip(
            reversed(range(image.rank)), widths[::2], widths[1::2], strict=False
        ):
            size, is_reflected = n.length_of(image, dim), name == "reflection_pad"
            if is_reflected and any(
                is_size(w) and is_size(size) and w >= size for w in (before, after)
            ):
                raise ShapeError(
                    f"a reflection must be narrower than its axis, whose size is {size}"
                )
            if (before, after) != (0, 0):
                last, count = n.as_scalar(n.minus(size, 1)), n.plus(n.plus(before, size), after)
                places = pointwise("sub", counting(count), n.as_scalar(before))
                if is_reflected:
                    beyond = pointwise("abs", pointwise("sub", pointwise("abs", places), last))
                    places = pointwise("sub", last, beyond)
                image = looked_up(
                    image, pointwise("minimum", pointwise("maximum", places, 0), last), dim
                )
        return self.set(self._result(image))
