"""Generates one of attention's kernels, from the templates and the closures for its chain."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from compiler.codegen.attention import sources, wgmma
from compiler.codegen.attention.chains import Chain
from compiler.codegen.attention.results import write_finish
from compiler.codegen.attention.share import Share
from compiler.codegen.attention.survey import Mask, SurveyWriter, Tables
from compiler.codegen.attention.tiling import Tiling
from compiler.codegen.attention.weights import closures_of, staged_offsets
from compiler.codegen.expressions import literal
from compiler.codegen.kernel import Kernel, preamble, signature
from compiler.codegen.writer import Writer
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Tensor
from compiler.ir.printer import value_names
from compiler.ir.sizes import ceil_div, hidden, plain, round_up, smaller

_BEFORE = ("barriers", "tiles", "intervals", "warp_matmuls")
_AFTER = ("loading", "softmax", "mainloop")


@dataclass(frozen=True)
class Attend:
    """All that a kernel is generated from."""

    name: str
    body: Fusion
    chain: Chain
    tiling: Tiling
    tables: Tables
    partials: Mapping[Tensor, Tensor]  # which it stores in place of its outputs, if it is split
    queue: Tensor | None  # a counter that starts at 0, if it has one
    section: int  # these two are as in `Work` of loading.cuh
    period: int
    multiprocessors: int
    is_dependent_launch: bool

    @property
    def splits(self) -> int:
        """Of the columns. A kernel that sums whole tiles has an item for each."""
        tiles = ceil_div(self.chain.columns, self.tiling.columns)
        return tiles if self.chain.sums_tiles else self.tiling.splits

    @property
    def parts(self) -> int:
        """Such a kernel splits its runs instead."""
        return self.tiling.splits if self.chain.sums_tiles else 1

    @property
    def groups(self) -> int:
        return self.chain.groups // self.tiling.packing * self.parts

    @property
    def items(self) -> int:
        row_tiles = ceil_div(self.chain.rows * self.tiling.packing, self.tiling.rows)
        return self.groups * row_tiles * self.splits


def generate_attention(own: Attend) -> Kernel:
    """The kernel. Its inputs are the body's, and then any copies, tables and queue."""
    chain, tiling, writer = own.chain, own.tiling, Writer()
    outputs = [*(own.partials.values() or chain.outputs)]
    given = [*own.body.inputs, *chain.copies.values()]
    names = value_names(own.body)
    names |= {copy: f"copy{n}" for n, copy in enumerate(chain.copies.values())}
    names |= {partial: f"partial{n}" for n, partial in enumerate(own.partials.values())}
    names |= {own.queue: "queue"} if own.queue else {}

    mask = Mask(chain, tiling.packing)
    closures = closures_of(share := Share(chain, tiling, bool(mask.conditions)), mask.assumed)
    staged, staged_bytes = staged_offsets(closures)
    writer.line("const index_t quad = ft::first_vector();")
    sources.write_member(writer, chain)
    opening = "const auto survey = [=](index_t member, ft::Interval rows, ft::Interval columns)"
    with writer.block(opening, "};"):
        (survey := SurveyWriter(writer, names, mask, tiling, own.tables)).write()
    sources.write_lines(writer, names, share)
    sources.write_stage(writer, names, share, staged)
    for name, closure in closures.items():
        closure.write(writer, names, name, staged)
    write_finish(writer, names, share, own.partials)
    _write_call(writer, own, "drop" if "drop" in closures else "ft::Unchanged()")

    fusion = Fusion([*given, *survey.tables_read, *filter(None, [own.queue])], outputs)
    parameters, integers = signature(fusion, names, writer, own.is_dependent_launch)
    shared_bytes, body = tiling.shared_bytes(chain, staged_bytes), "\n".join(writer.lines)
    configuration = _configuration(chain, tiling, staged_bytes, shared_bytes)
    templates = _templates(chain, tiling) + configuration
    # A call in the kernel, as of an assertion, would make ptxas wait for each wgmma.
    options = "#define FT_NO_CALLS\n" * tiling.is_warpgroup
    return Kernel(
        fusion=fusion,
        name=f"fused_{own.name}",
        preamble=options + preamble(writer, templates + body, parameters) + templates,
        parameters=parameters,
        body=body,
        grid=(plain(smaller(own.items, own.multiprocessors * tiling.occupancy)), 1, 1),
        block=(tiling.threads, 1, 1),
        integers=integers,
        shared_bytes=shared_bytes,
        is_dependent_launch=own.is_dependent_launch,
        multiplier=str(tiling),
        occupancy=tiling.occupancy,
    )


def _write_call(writer: Writer, own: Attend, drop: str) -> None:
    chain, tiling = own.chain, own.tiling
    sizes = [own.groups, chain.lead.repeats, chain.rows * tiling.packing, chain.columns]
    sizes += [own.splits, own.parts, own.section, own.period]
    # The repeats, the splits and the parts are constants if they are 1, to spare their loops.
    spelled = [
        "1" if place in (1, 4, 5) and size == 1 else f"int({writer.integer(hidden(size, place))})"
        for place, size in enumerate(sizes)
    ]
    spelled.append("(int*)queue" if own.queue else "nullptr")
    writer.line(f"const ft::Work work = {{{', '.join(spelled)}}};")
    matmuls = f"ft::{'Warpgroup' if tiling.is_warpgroup else 'Warp'}Matmuls<Chain>"
    scale = literal(chain.softmax.scale if chain.softmax else 1.0, DataType.Float)
    closures = f"ft::sources({', '.join(sources.NAMES)})"
    writer.line(f"ft::attend<Chain, {matmuls}>(work, {closures}, {scale}, weigh, {drop}, finish);")


def _configuration(chain: Chain, tiling: Tiling, staged_bytes: int, shared_bytes: int) -> str:
    """The struct that the templates take as `C`."""
    first, second = chain.sums
    numbers = {
        "Rows": tiling.rows,
        "Columns": tiling.columns,
        "Warps": tiling.rows // 16,
        "Loaders": tiling.loaders,
        "Stages": tiling.stages,
        "Holds": tiling.holds,
        "Products": len(chain.products),
        "FirstWidth": chain.widths[0],
        "SecondWidth": chain.widths[1],
        "StagedBytes": staged_bytes,
        "SharedBytes": shared_bytes,
        "Registers": tiling.registers,
        "LoaderRegisters": tiling.loader_registers,
    }
    product = chain.products[0].definition
    flags = {
        "IsBfloat": chain.dtype is DataType.BFloat16,
        "IsTf32": bool(product and product.is_approximate),
        "IsTransposed": chain.is_transposed,
        "IsPacked": tiling.packing > 1,
        "HasSoftmax": chain.softmax is not None,
        "SumsTiles": chain.sums_tiles,
        "MixesFirst": bool(first and first.operand),
        "MixesSecond": second is not None,
        "Overlaps": tiling.overlaps,
        "HasQueue": tiling.has_queue,
    }
    lines = [f"using Element = {chain.dtype.cuda};"]
    lines += (f"static constexpr int {name} = {value};" for name, value in numbers.items())
    lines += (
        f"static constexpr bool {name} = {str(value).lower()};" for name, value in flags.items()
    )
    return "struct Chain {\n" + "".join(f"  {line}\n" for line in lines) + "};\n\n"


def _templates(chain: Chain, tiling: Tiling) -> str:
    own = ""
    if tiling.is_warpgroup:
        pairs = zip(chain.widths, chain.sums, strict=True)
        padded = [round_up(width, 32) for width, each in pairs if each and each.operand]
        widths = [
            tiling.columns,
            *(min(n, 128) for n in padded),
            *(n - 128 for n in padded if n > 128),
        ]
        own = f"{wgmma.instructions(chain.dtype, widths)}\n{_template('warpgroup_matmuls')}"
    return "".join(map(_template, _BEFORE)) + own + "".join(map(_template, _AFTER))


@functools.cache
def _template(name: str) -> str:
    return f"{Path(__file__).with_name(f'{name}.cuh').read_text()}\n"
