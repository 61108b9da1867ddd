// Moves N consecutive elements between global memory and registers, up to 16 bytes at a time.
namespace ft {

template <int N, class T> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  T lanes[N];
};

template <int N, class T> __device__ __forceinline__ Vector<N, T>* as_vector(const T* memory) {
#ifndef __CUDACC__
  host::require_alignment(memory, alignof(Vector<N, T>));
#endif
  return (Vector<N, T>*)memory;
}

template <int N, class T> __device__ __forceinline__ void load(T* registers, const T* memory) {
  const Vector<N, T> vector = *as_vector<N>(memory);
#pragma unroll
  for (int lane = 0; lane < N; ++lane) registers[lane] = vector.lanes[lane];
}

template <int N, class T> __device__ __forceinline__ void store(T* memory, const T* registers) {
  Vector<N, T> vector;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) vector.lanes[lane] = registers[lane];
  *as_vector<N>(memory) = vector;
}

}  // namespace ft
