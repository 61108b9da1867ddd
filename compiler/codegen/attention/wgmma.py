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

    def instruction(adds: bool, operands: str, transposes: str, inputs: list[str]) -> str:
        """In `operands`, `a` and `b` are descriptors, whose low words are the last `inputs`."""
        sums = ", ".join(f"%{n}" for n in range(count))
        words = zip("ba", range(count + len(inputs) - 1, 0, -1), strict=False)
        setup = "".join(f"mov.b64 {name}, {{%{number}, {_HIGH_WORD}}}; " for name, number in words)
        name = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind}"
        call = f"{name} {{{sums}}}, {operands}, {adds:d}, 1, 1, {transposes};"
        text = f"{{ .reg .b64 a, b; {setup}{call} }}"
        outputs = ", ".join(f'"{"=+"[adds]}f"(sums[{n}])' for n in range(count))
        given = ", ".join(f'"r"({each})' for each in inputs)
        return f'asm volatile("{text}"\n      : {outputs} : {given});'

    setting, adding = (instruction(adds, "a, b", "0, 0", ["a", "b"]) for adds in (False, True))
    left = ", ".join(f"%{count + n}" for n in range(4))
    mixing = instruction(True, f"{{{left}}}, b", "1", [*(f"a[{n}]" for n in range(4)), "b"])
    return f"""template <> struct Wgmma<{width}> {{
  static __device__ __forceinline__ void of_shared(float* sums, unsigned a, unsigned b, int adds) {{
    if (adds) {adding}
    else {setting}
  }}
  static __device__ __forceinline__ void of_registers(float* sums, const unsigned* a, unsigned b) {{
    {mixing}
  }}
}};

"""
