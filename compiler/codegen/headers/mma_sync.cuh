// A warp's matrix instructions, from sm_80 on. Each adds a product to a 16x8 block, of which lane
// 4 * g + t has two accumulators in row g and two in row g + 8, from column 2 * t.
namespace ft {

// For 16-bit floats, over 16 of K.
template <bool IsBfloat> __device__ __forceinline__ void multiply_add(float* acc, const unsigned* a, const unsigned* b) {
#ifdef __CUDACC__
#define FT_MMA(types) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (IsBfloat) FT_MMA("bf16.bf16");
  else FT_MMA("f16.f16");
#else
  host::multiply_add<IsBfloat>(acc, a, b);
#endif
}

// For TF32, over 8 of K. It ignores the last 13 bits of each operand.
__device__ __forceinline__ void multiply_add_tf32(float* acc, const unsigned* a, const unsigned* b) {
#ifdef __CUDACC__
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  host::multiply_add_tf32(acc, a, b);
#endif
}

}  // namespace ft
