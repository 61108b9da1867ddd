// Moves N consecutive elements between memory and registers, up to 16 bytes at a time.
namespace ft {

template <int Bytes> struct Word { using Type = unsigned; };
template <> struct Word<1> { using Type = unsigned char; };
template <> struct Word<2> { using Type = unsigned short; };

// N elements, kept as whole words. Otherwise a predicated load would be followed by unpacking under
// the same predicate, which would wait for the load.
template <int N, class T> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  typename Word<N * sizeof(T)>::Type words[(N * sizeof(T) + 3) / 4];
  __device__ __forceinline__ T& operator[](int lane) { return reinterpret_cast<T*>(words)[lane]; }
};

template <int N, class T> __device__ __forceinline__ Vector<N, T>* as_vector(const T* memory) {
#ifndef __CUDACC__
  host::require_alignment(memory, alignof(Vector<N, T>));
#endif
  return (Vector<N, T>*)memory;
}

template <int N, class T> __device__ __forceinline__ Vector<N, T> load(const T* memory) { return *as_vector<N>(memory); }

// Loads a vector of which only the lanes from `first` to `last` are wanted. Those are constants
// once loops are unrolled. If they lie in one word, as at a patch's edge, only that is loaded.
template <int N, class T> __device__ __forceinline__ void load_lanes(Vector<N, T>& vector, const T* memory, int first, int last) {
  const int low = (first < 0 ? 0 : first) * sizeof(T) / 4, high = ((last < N ? last + 1 : N) * sizeof(T) - 1) / 4;
  if (low == high) vector.words[low] = as_vector<N>(memory)->words[low];
  else vector = *as_vector<N>(memory);
}

template <int N, class T> __device__ __forceinline__ Vector<N, T> pack(const T* registers) {
  Vector<N, T> vector;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) vector[lane] = registers[lane];
  return vector;
}

// Reads a lane of a vector that is loaded under one predicate and used under another. With `[]`,
// the compiler would first move each 16-bit lane to a register of its own.
template <class Packed> __device__ __forceinline__ auto unpack(Packed& vector, int lane) {
#ifdef __CUDACC__
  if constexpr (sizeof(vector[0]) == 2 && sizeof(Packed) > 2) {
    unsigned short halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(((unsigned*)&vector)[lane / 2]));
    return reinterpret_cast<decltype(vector[0])>(halves[lane % 2]);
  }
#endif
  return vector[lane];
}

// A mask with a bit for each of the first `count` lanes, of at most 16.
__device__ __forceinline__ unsigned first_lanes(index_t count) { return ~(~0u << (count < 0 ? 0 : count > 16 ? 16 : count)); }

// Returns the mask, but hides from the compiler that it was tested before. Keeping each bit's test
// would cost more than repeating it.
__device__ __forceinline__ unsigned afresh(unsigned mask) {
#ifdef __CUDACC__
  asm volatile("" : "+r"(mask));
#endif
  return mask;
}

template <int N, class T> __device__ __forceinline__ void store(T* memory, const T* registers) {
  *as_vector<N>(memory) = pack<N>(registers);
}

}  // namespace ft
