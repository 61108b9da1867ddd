// The barriers between the warps that load tiles and the warps that multiply them.
namespace ft {

// An mbarrier in shared memory. Its phase ends when all its arrivals have come, and then the next
// one starts. A wait names the parity of the phase that it wants to have ended.
struct Barrier {
#ifdef __CUDACC__
  unsigned long long state;
  __device__ __forceinline__ unsigned address() const { return __cvta_generic_to_shared(this); }
  __device__ __forceinline__ void expect(int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory"); }
  __device__ __forceinline__ void arrive() { asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address()) : "memory"); }
  __device__ __forceinline__ void arrive_after_copies() { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory"); }
  __device__ __forceinline__ void wait(unsigned parity) {
#if __CUDA_ARCH__ >= 900
#define FT_POLL "mbarrier.try_wait"
#else
#define FT_POLL "mbarrier.test_wait"
#endif
    asm volatile("{ .reg .pred ended; again: " FT_POLL ".parity.shared.b64 ended, [%0], %1; @!ended bra again; }" ::"r"(address()), "r"(parity) : "memory");
  }
#else
  short expected, missing;
  unsigned phase;
  void expect(int arrivals) { expected = missing = arrivals, phase = 0; }
  void arrive() {
    ++host::arrivals;
    if (--missing == 0) missing = expected, phase ^= 1;
  }
  void arrive_after_copies() { ft::end_copies(), ft::wait_for_copies<0>(), arrive(); }
  void wait(unsigned parity) {
    __syncwarp();  // so that all the lanes see the same phase
    while (phase == parity) host::wait(host::POLL);
    __syncwarp();
  }
#endif
};

// A place in a ring of buffers, and the parity of the laps so far.
template <int Length> struct Ring {
  unsigned place = 0, lap = 0;
  __device__ __forceinline__ void advance() {
    if (++place == Length) place = 0, lap ^= 1;
  }
};

}  // namespace ft
