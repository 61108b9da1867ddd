// Loads two or four 8x8 matrices of 16-bit elements from shared memory, without transposing them.
namespace ft {

struct LoadRows {
  template <int Count> static __device__ __forceinline__ void matrices(unsigned* words, const void* row) {
#ifdef __CUDACC__
    const unsigned address = __cvta_generic_to_shared(row);
    if constexpr (Count == 2) asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address) : "memory");
    else asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
#else
    host::load_matrices<Count>(words, row, false);
#endif
  }
};

}  // namespace ft
