// Multiplies one tile. Global memory is some stages ahead, and shared memory 16 of K ahead.
namespace ft {

// An operand's two loads, and the stages between them, which start `Start` bytes into the arena.
template <int Start, class First, class Second> struct Operand {
  using Panel = typename First::Panel;
  First first;
  Second second;
  int first_row, reading = 0, copying = 0;

  static __device__ __forceinline__ int after(int stage) { return stage == (First::Stages - 1) * Panel::Bytes ? 0 : stage + Panel::Bytes; }
  static __device__ __forceinline__ char* at(int stage) { return ft::arena() + Start + stage; }

  __device__ __forceinline__ void copy(int step, int part, int parts) {
    first.copy(at(copying), first_row, step, part, parts);
    if (part == parts - 1) copying = after(copying);
  }
  __device__ __forceinline__ auto read(int sixteenth) const { return second.read(at(reading), sixteenth); }
};

template <int Start, class First, class Second> __device__ __forceinline__ Operand<Start, First, Second> operand(const Work& work, First first, Second second) {
  return {first, second, First::Panel::Side::first_row(work)};
}

// A warp's: for each 16x8 block, two in row g and two in row g + 8, from column 2 * t.
template <class Tiles> struct Sums { float blocks[Tiles::WarpM / 16][Tiles::WarpN / 8][4]; };

template <bool IsBfloat> __device__ __forceinline__ void multiply_add(float* sums, const unsigned* a, const unsigned* b) {
#ifdef __CUDACC__
#define FT_MMA(types) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (IsBfloat) FT_MMA("bf16.bf16");
  else FT_MMA("f16.f16");
#else
  host::multiply_add<IsBfloat>(sums, a, b);
#endif
}

template <class Tiles, bool IsBfloat, class A, class B> __device__ __forceinline__ Sums<Tiles> multiply(const Work& work, A a, B b) {
  constexpr int Sixteenths = Tiles::WarpK / 16, Parts = Sixteenths > 1 ? Sixteenths - 1 : 1, Ahead = Tiles::Stages - 1;
  const auto both = [&](auto act) { act(a), act(b); };
  both([&](auto& x) { x.first.fetch(x.first_row, work.step(work.first)), x.second.fetch(x.first_row, work.step(work.first)); });
#pragma unroll 1
  for (int stage = 0; stage < Ahead; ++stage) {
    both([&](auto& x) { x.copy(work.step(work.first + stage), 0, 1); });
    ft::end_copies();
  }
  both([&](auto& x) { x.first.put(x.at(0)), x.first.fetch(x.first_row, work.step(work.first + 1)); });
  ft::wait_for_copies<Ahead - 1>();
  __syncthreads();

  Sums<Tiles> sums = {};
  auto next_a = a.read(0);
  auto next_b = b.read(0);
#pragma unroll 1
  for (int step = work.first; step < work.end; ++step) {
    both([&](auto& x) { x.second.advance(), x.second.fetch(x.first_row, work.step(step + 1)); });
#pragma unroll
    for (int sixteenth = 0; sixteenth < Sixteenths; ++sixteenth) {
      const auto read_a = next_a;
      const auto read_b = next_b;
      // These overwrite the last step's stage, which all warps had read before its barrier.
      if (sixteenth < Parts) both([&](auto& x) { x.copy(work.step(step + Ahead), sixteenth, Parts); });
      if (sixteenth == Sixteenths - 1) {
        ft::end_copies();
        both([&](auto& x) { x.reading = x.after(x.reading); });
        if (step + 1 < work.end) both([&](auto& x) { x.first.put(x.at(x.reading)), x.first.fetch(x.first_row, work.step(step + 2)); });
        ft::wait_for_copies<Ahead - 1>();
        __syncthreads();
      }
      next_a = a.read((sixteenth + 1) % Sixteenths), next_b = b.read((sixteenth + 1) % Sixteenths);
      const auto left = a.second.finish(read_a, step, sixteenth);
      const auto right = b.second.finish(read_b, step, sixteenth);
#pragma unroll
      for (int i = 0; i < Tiles::WarpM / 16; ++i) {
#pragma unroll
        for (int j = 0; j < Tiles::WarpN / 8; ++j) multiply_add<IsBfloat>(sums.blocks[i][j], left.words + 4 * i, right.words + 2 * j);
      }
    }
  }
  ft::wait_for_copies<0>();
  __syncthreads();  // the arena is now free
  return sums;
}

}  // namespace ft
