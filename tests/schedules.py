"""Random manual schedules."""

from hypothesis import strategies as st

from compiler import ParallelType

P = ParallelType


def shuffle_loops(draw, tensor):
    for _ in range(draw(st.integers(0, 4))):
        loops = tensor.get_loop_domain()
        first, *others = draw(st.permutations(range(len(loops))))
        alike = [i for i in others if loops[i].is_reduction() == loops[first].is_reduction()]
        if alike and draw(st.booleans()):
            tensor.merge(first, alike[0])
        else:
            tensor.split(first, draw(st.integers(1, 5)), draw(st.booleans()))
    tensor.reorder(dict(enumerate(draw(st.permutations(range(len(tensor.get_loop_domain())))))))


def spread_loops(draw, tensor, with_grid):
    kinds = [P.serial] * 4 + [P.unroll, P.block_x, P.block_y] + [P.grid_x] * with_grid
    loops = tensor.get_loop_domain()
    for axis, kind in zip(loops, draw(st.permutations(kinds)), strict=False):
        if not (axis.is_reduction() and kind is P.grid_x):
            axis.parallelize(kind)
    if draw(st.booleans()):
        loops[-1].parallelize(P.vectorize)
