// The pipelined main loop, which multiplies one tile. Loads from global memory run some stages
// ahead of the multiplications, and loads from shared memory run a span of K ahead.
namespace ft {

// An operand's two loads, and the pipeline stages between them, which begin `Start` bytes into
// dynamic shared memory.
template <int Start, class First, class Second> struct Operand {
  using Panel = typename First::Panel;
  First first;
  Second second;
  int first_row, reading = 0, copying = 0;
  bool has_started = false;  // whether its first stages were copied early
  typename Second::Read next;

  static __device__ __forceinline__ int after(int stage) { return stage == (First::Stages - 1) * Panel::Bytes ? 0 : stage + Panel::Bytes; }
  static __device__ __forceinline__ char* at(int stage) { return ft::arena() + Start + stage; }

  __device__ __forceinline__ void copy(int step, int part = 0, int parts = 1) {
    first.copy(at(copying), first_row, step, part, parts);
    if (part == parts - 1) copying = after(copying);
  }
  __device__ __forceinline__ void fetch(int step) { first.fetch(first_row, step); }
  __device__ __forceinline__ void put() { first.put(at(reading)); }
  __device__ __forceinline__ void fetch_scales(int step, bool is_first = false) { second.fetch(first_row, step, is_first); }
  __device__ __forceinline__ void advance() { reading = after(reading); }
  __device__ __forceinline__ void read(int span) { next = second.read(at(reading), span); }
};

template <int Start, class First, class Second> __device__ __forceinline__ Operand<Start, First, Second> operand(const Work& work, First first, Second second) {
  return {first, second, First::Panel::Side::first_row(work)};
}

// A thread's accumulators. Of each 16x8 block of the warp's tile, lane 4 * g + t has two in row g
// and two in row g + 8, from column 2 * t.
template <class Tiles> struct Accumulators { float blocks[Tiles::WarpM / 16][Tiles::WarpN / 8][4]; };

// Multiplies a warp's part of one step, from its span number `Span` on. It
// recurses because `#pragma unroll` gives up on long loops.
template <class Tiles, bool IsBfloat, int Span, class A, class B>
__device__ __forceinline__ void multiply_step(const Work& work, int step, A& a, B& b, Accumulators<Tiles>& acc) {
  constexpr int Count = Tiles::WarpK / Tiles::Span, Parts = Count > 1 ? Count - 1 : 1, Ahead = Tiles::Stages - 1;
  const auto left = a.second.finish(a.next, step, Span);
  const auto right = b.second.finish(b.next, step, Span);
  // These overwrite the last step's stage, which all warps had read before its barrier.
  if (Span < Parts) a.copy(work.step(step + Ahead), Span, Parts), b.copy(work.step(step + Ahead), Span, Parts);
  if (Span == Count - 1) {
    ft::end_copies();
    a.advance(), b.advance();
    if (step + 1 < work.end) {  // which also keeps ptxas from touching the loads' results any sooner
      a.fetch_scales(work.step(step + 2)), b.fetch_scales(work.step(step + 2));
      a.put(), a.fetch(work.step(step + 2)), b.put(), b.fetch(work.step(step + 2));
    }
    ft::wait_for_copies<Ahead - 1>();
    __syncthreads();
  }
  a.read((Span + 1) % Count), b.read((Span + 1) % Count);
#pragma unroll
  for (int n = 0; n < Tiles::Span / 16 * (Tiles::WarpM / 16); ++n) {
    const int part = n / (Tiles::WarpM / 16), i = n % (Tiles::WarpM / 16);
#pragma unroll
    for (int j = 0; j < Tiles::WarpN / 8; ++j) ft::multiply_add<IsBfloat>(acc.blocks[i][j], left.words[part] + 4 * i, right.words[part] + 2 * j);
  }
  if constexpr (Span + 1 < Count) multiply_step<Tiles, IsBfloat, Span + 1>(work, step, a, b, acc);
}

// Starts one operand's part of `start_copies`, for a kernel that has not yet waited for the last.
template <class Tiles, class Own> __device__ __forceinline__ void copy_early(const Work& work, Own& operand) {
#pragma unroll 1
  for (int stage = 0; stage < Tiles::Stages - 1; ++stage) operand.copy(work.step(work.first + stage));
  operand.has_started = true;
}

// Or only brings those stages to L2, which is right even if the last kernel still writes them.
template <class Tiles, class Own> __device__ __forceinline__ void prefetch_early(const Work& work, Own& operand) {
#pragma unroll 1
  for (int stage = 0; stage < Tiles::Stages - 1; ++stage) operand.first.prefetch(operand.first_row, work.step(work.first + stage));
}

// Starts to fill the pipeline. `multiply` must follow.
template <class Tiles, class A, class B> __device__ __forceinline__ void start_copies(const Work& work, A& a, B& b) {
  a.fetch_scales(work.step(work.first), true), b.fetch_scales(work.step(work.first), true);
#pragma unroll 1
  for (int stage = 0; stage < Tiles::Stages - 1; ++stage) {
    if (!a.has_started) a.copy(work.step(work.first + stage));
    if (!b.has_started) b.copy(work.step(work.first + stage));
    ft::end_copies();
  }
}

template <class Tiles, bool IsBfloat, class A, class B> __device__ __forceinline__ Accumulators<Tiles> multiply(const Work& work, A& a, B& b) {
  constexpr int Ahead = Tiles::Stages - 1;
  a.fetch(work.step(work.first)), b.fetch(work.step(work.first));
  a.put(), a.fetch(work.step(work.first + 1)), b.put(), b.fetch(work.step(work.first + 1));
  a.fetch_scales(work.step(work.first + 1)), b.fetch_scales(work.step(work.first + 1));
  ft::wait_for_copies<Ahead - 1>();
  __syncthreads();

  Accumulators<Tiles> acc = {};
  a.read(0), b.read(0);
#pragma unroll 1
  for (int step = work.first; step < work.end; ++step) multiply_step<Tiles, IsBfloat, 0>(work, step, a, b, acc);
  ft::wait_for_copies<0>();
  __syncthreads();  // the epilogue may reuse shared memory after this
  return acc;
}

}  // namespace ft
