// An operand's first load: from global memory to a panel in shared memory, in the same order.
namespace ft {

// Returns an address in shared memory, but hides from the compiler how it was computed. Constants
// that are added to it then become immediate offsets, and do not take a register each.
__device__ __forceinline__ char* settled(char* shared) {
#ifdef __CUDACC__
  unsigned address = __cvta_generic_to_shared(shared);
  asm("" : "+r"(address));
  return (char*)__cvta_shared_to_generic(address);
#else
  return shared;
#endif
}

// One pipeline stage of an operand in shared memory. Its lines run along K, or along M or N if
// `Crosswise`. Each T holds `Tall` rows of the operand, and `Deep` of its K.
template <class S, class T, bool IsCrosswise, int Tall, int Deep> struct Panel {
  using Side = S;
  using Tiles = typename S::Tiles;
  using Element = T;
  static constexpr bool Crosswise = IsCrosswise;
  static constexpr int Lanes = 16 / sizeof(T), Rows = S::Rows / Tall, Depth = Tiles::TileK / Deep, Lines = Crosswise ? Depth : Rows;
  static constexpr int Vectors = (Crosswise ? Rows : Depth) / Lanes, Bytes = 16 * Lines * Vectors;
  // The iterations that each thread takes to fill the panel.
  static constexpr int Iterations = (Lines * Vectors + Tiles::Threads - 1) / Tiles::Threads;
  static constexpr int Mixed = Vectors % 8 == 0 ? 8 : Vectors % 4 == 0 ? 4 : Vectors % 2 == 0 ? 2 : 1;
  // The vectors of one line that a second load takes at once.
  static constexpr int Spread = Mixed < 8 ? 1 : Crosswise ? 1 + (sizeof(T) == 4 && Tall == 1) : sizeof(T) == 2 ? Tiles::Run / 2 : 1;

  static constexpr int Eighth = 128 * Vectors;  // the bytes of eight lines, after which the swizzle repeats

  // The address of a vector. The swizzle puts the same vector of eight lines into different banks.
  static __device__ __forceinline__ char* at(char* stage, unsigned line, unsigned vector, unsigned byte = 0) {
    return settled(stage + (16 * (line * Vectors + (vector ^ (line * Spread / (8 / Mixed) % Mixed))) + byte));
  }

  // Calls `visit` on this thread's vector for one `iteration`, with its address in the panel, and
  // its line and its number in the operand.
  template <class Visit> static __device__ __forceinline__ void visit(char* stage, int first_row, int step, int iteration, Visit visit) {
    // Whether the iterations differ only by constant offsets.
    constexpr bool IsRegular = Tiles::Threads % (8 * Vectors) == 0;
    const unsigned number = threadIdx.x + iteration * Tiles::Threads * !IsRegular, line = number / Vectors, vector = number % Vectors;
    const int lower = iteration * Tiles::Threads / Vectors * IsRegular, k = step * Depth;
    if ((iteration + 1) * Tiles::Threads <= Lines * Vectors || line + lower < Lines)
      visit(at(stage, line, vector) + lower / 8 * Eighth, (Crosswise ? k : first_row) + int(line) + lower, int((Crosswise ? unsigned(first_row) / Tall : k) / Lanes + vector));
  }
};

// A vector to copy from global memory, which is wholly in bounds or wholly out.
struct Source {
  const void* first;
  bool is_inside;

  __device__ __forceinline__ void copy_to(char* place) const { ft::copy_async_or_zeros(place, first, is_inside); }
  __device__ __forceinline__ void prefetch() const { if (is_inside) ft::prefetch<2>(first); }
};

// The same, where only some of its 16 bytes may be in bounds.
struct Ragged {
  const void* first;
  int bytes;
  bool overhangs;  // whether it passes the tensor's end, where compute-sanitizer would count all 16 bytes as read

  __device__ __forceinline__ void copy_to(char* place) const {
    if (!overhangs || !bytes) return ft::copy_async(place, first, bytes);
#pragma unroll 1
    for (int n = 0; n < 16; ++n) place[n] = n < bytes ? ((const char*)first)[n] : 0;
  }
  __device__ __forceinline__ void prefetch() const { if (bytes) ft::prefetch<2>(first); }
};

__device__ __forceinline__ int bytes_in_vector(index_t elements, int size) { return elements <= 0 ? 0 : elements >= 16 / size ? 16 : elements * size; }

// Zeroes all but the first `lanes` of eight 16-bit lanes. A tile's padding along K must be zero,
// and a prologue may have changed it.
template <class Eight> __device__ __forceinline__ Eight first_of(Eight vector, index_t lanes) {
  if (lanes >= 8) return vector;
#pragma unroll
  for (int n = 0; n < 4; ++n) vector.words[n] &= lanes > 2 * n + 1 ? ~0u : lanes > 2 * n ? 0xffff : 0;
  return vector;
}

// The first load by asynchronous copies, some stages ahead. `locate(line, vector)` returns a
// `Source` or a `Ragged`.
template <class P, class Locate> struct Copied {
  using Panel = P;
  static constexpr int Stages = P::Tiles::Stages;
  Locate locate;

  // Starts one part of a stage's copies. The main loop spreads the parts among its multiplications.
  __device__ __forceinline__ void copy(char* stage, int first_row, int step, int part, int parts) {
#pragma unroll
    for (int iteration = 0; iteration < P::Iterations; ++iteration) {
      if (iteration * parts / P::Iterations != part) continue;
      P::visit(stage, first_row, step, iteration, [&](char* place, int line, int vector) { locate(line, vector).copy_to(place); });
    }
  }
  __device__ __forceinline__ void prefetch(int first_row, int step) {
#pragma unroll
    for (int iteration = 0; iteration < P::Iterations; ++iteration)
      P::visit(ft::arena(), first_row, step, iteration, [&](char*, int line, int vector) { if (vector % 2 == 0) locate(line, vector).prefetch(); });
  }
  __device__ __forceinline__ void fetch(int, int) {}
  __device__ __forceinline__ void put(char*) {}
};

// The first load by ordinary loads, one step ahead. `start(line, vector)` starts them, and returns
// a closure for the rest of the prologue.
template <class P, class Start> struct Computed {
  using Panel = P;
  static constexpr int Stages = 2;
  Start start;
  Pending<decltype(start(0, 0))> vectors[P::Iterations];

  __device__ __forceinline__ void copy(char*, int, int, int, int) {}

  __device__ __forceinline__ void fetch(int first_row, int step) {
#pragma unroll
    for (int iteration = 0; iteration < P::Iterations; ++iteration) P::visit(ft::arena(), first_row, step, iteration, [&](char*, int line, int vector) { vectors[iteration] = start(line, vector); });
  }

  __device__ __forceinline__ void put(char* stage) {
#pragma unroll
    for (int iteration = 0; iteration < P::Iterations; ++iteration)
      P::visit(stage, 0, 0, iteration, [&](char* place, int, int) { *ft::as_vector<P::Lanes>((typename P::Element*)place) = vectors[iteration].finish(); });
  }
};

template <class P, class Locate> __device__ __forceinline__ Copied<P, Locate> copied(Locate locate) { return {locate}; }
template <class P, class Start> __device__ __forceinline__ Computed<P, Start> computed(Start start) { return {start}; }

}  // namespace ft
