"""Writes Hopper's wgmma instructions, whose operand lists are too long to spell by hand."""

from __future__ import annotations

from collections.abc import Iterable

from compiler.ir.dtypes import DataType

# The high word of a descriptor: 1,024 bytes from eight lines to the next, and the 128-byte swizzle.
_HIGH_WORD = 1 << 30 | 1024 // 16


def instructions(dtype: DataType, widths: Iterable[int]) -> str:
    """The C++ for `ft::Wgmma<N>`, which multiplies 64 rows by 16 of K by N, for each width N."""
    kind = "bf16" if dtype is DataType.BFloat16 else "f16"
    structs = "".join(_struct(kind, width) for width in sorted(set(widths)))
    return f"namespace ft {{\n\ntemplate <int N> struct Wgmma;\n\n{structs}}}  // namespace ft\n"


def _struct(kind: str, width: int) -> str:
    count = width // 2
    sums = ", ".join(f"%{n}" for n in range(count))
    opening = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {{{sums}}}"

    def both_ways(setup: str, operands: str, last: str, inputs: str) -> str:
        """An instruction that adds to the sums, and one that sets them."""
        lines = []
        for keyword, adds, access in (("if (adds)", 1, "+"), ("else", 0, "=")):
            outputs = ", ".join(f'"{access}f"(sums[{n}])' for n in range(count))
            text = f"{{ .reg .b64 a, b; {setup} {opening}, {operands}, {adds}, 1, 1, {last}; }}"
            lines.append(f'    {keyword} asm volatile("{text}"\n      : {outputs} : {inputs});\n')
        return "".join(lines)

    def descriptor(name: str, number: int) -> str:
        return f"mov.b64 {name}, {{%{count + number}, {_HIGH_WORD}}};"

    words = ", ".join(f"%{count + n}" for n in range(4))
    in_registers = ", ".join(f'"r"(a[{n}])' for n in range(4))
    return (
        f"template <> struct Wgmma<{width}> {{\n"
        "  static __device__ __forceinline__ void of_shared(float* sums, unsigned a, unsigned b, bool adds) {\n"
        + both_ways(f"{descriptor('a', 0)} {descriptor('b', 1)}", "a, b", "0, 0", '"r"(a), "r"(b)')
        + "  }\n"
        "  template <int Transposes> static __device__ __forceinline__ void of_registers(float* sums, const unsigned* a, unsigned b, bool adds) {\n"
        + both_ways(descriptor("b", 4), f"{{{words}}}, b", f"%{count + 5}", f'{in_registers}, "r"(b), "n"(Transposes)')
        + "  }\n};\n\n"
    )
