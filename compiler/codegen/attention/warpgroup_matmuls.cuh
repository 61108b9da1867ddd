// Attention's two matmuls by Hopper's wgmma, in which four warps share 64 rows. They run in the
// background until they are waited for. wgmma.py writes the instructions, as `Wgmma<N>`.
//
// No proxy fence lies between a tile's cp.async and the wgmma that reads it, only the mbarrier. The
// same is true of CUTLASS's warp-specialized mainloop for cp.async, and a fence costs 1% to 5%.
namespace ft {

template <class C> struct WarpgroupMatmuls {
  // The low word of a matrix's descriptor: its address, and the distance between its strips. The
  // high word is always the same.
  template <class Own> static __device__ __forceinline__ unsigned descriptor(const char* tile) {
    return unsigned(__cvta_generic_to_shared(tile)) / 16 % (1 << 14) | Own::StripBytes / 16 << 16;
  }

  // The resident rows stay in shared memory. Registers would gain 1%, but ptxas 13.0 writes over a
  // left operand that a loop does not change.
  template <class Own, class Resident> static __device__ __forceinline__ void score(float (&scores)[Own::Lines / 2], const char* rows, const char* tile) {
    const unsigned left = descriptor<Resident>(rows + __shfl_sync(~0u, threadIdx.x / 128, 0) * 64 * 128), right = descriptor<Own>(tile);
#pragma unroll
    for (int step = 0; step < Own::Depth; ++step) Wgmma<Own::Lines>::of_shared(scores, left + Resident::offset(0, 2 * step) / 16, right + Own::offset(0, 2 * step) / 16, step > 0);
  }

  template <class Own> static __device__ __forceinline__ void mix(float* sums, const unsigned* weights, const char* tile) {
    constexpr int First = Own::Padded < 128 ? Own::Padded : 128, Rest = Own::Padded - First;
    const unsigned right = descriptor<Own>(tile);
#pragma unroll
    for (int step = 0; step < Own::Lines / 16; ++step) {
      Wgmma<First>::of_registers(sums, weights + 4 * step, right + 128 * step);
      if constexpr (Rest > 0) Wgmma<Rest>::of_registers(sums + 64, weights + 4 * step, right + 128 * step + Own::StripBytes / 8);
    }
  }

  static __device__ __forceinline__ void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  static __device__ __forceinline__ void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
  template <int Latest> static __device__ __forceinline__ void wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Latest) : "memory"); }

  // Keeps the compiler from moving any use of these accumulators past this point.
  template <int Count> static __device__ __forceinline__ void settle(float (&sums)[Count]) {
#pragma unroll
    for (int n = 0; n < Count; ++n) asm volatile("" : "+f"(sums[n])::"memory");
  }

  // The loading warps give most of their registers to the others.
  template <bool IsLoading> static __device__ __forceinline__ void claim_registers() {
    if constexpr (IsLoading) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(C::LoaderRegisters));
    else asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(C::Registers));
  }
};

}  // namespace ft
