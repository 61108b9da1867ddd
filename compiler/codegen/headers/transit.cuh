// Copies a block's slab of a tensor between global and shared memory, both aligned to 16 bytes.
// `count` is its elements, which in the last block need not be a whole number of vectors.
namespace ft {

template <int Threads, class T> __device__ __forceinline__ void load_slab(T* slab, const T* memory, int count, int thread) {
  constexpr int LANES = 16 / sizeof(T);
  const int whole = count / LANES * LANES;
#pragma unroll 2
  for (int at = thread * LANES; at < whole; at += Threads * LANES) ft::copy_async(slab + at, memory + at);
#pragma unroll 1
  for (int at = whole + thread; at < count; at += Threads) slab[at] = memory[at];
}

template <int Threads, class T> __device__ __forceinline__ void store_slab(const T* slab, T* memory, int count, int thread) {
  constexpr int LANES = 16 / sizeof(T);
  struct alignas(16) Piece { unsigned words[4]; };
  const int whole = count / LANES * LANES;
#pragma unroll 2
  for (int at = thread * LANES; at < whole; at += Threads * LANES) *(Piece*)(memory + at) = *(const Piece*)(slab + at);
#pragma unroll 1
  for (int at = whole + thread; at < count; at += Threads) memory[at] = slab[at];
}

}  // namespace ft
