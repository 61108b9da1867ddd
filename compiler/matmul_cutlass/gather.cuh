// Loads an operand whose lines lie at some positions of a table. TMA cannot, so all 128 threads of
// the loading warpgroup copy 16 bytes at a time, into the swizzle that TMA would have made.

template <class Own> struct Gather {
  static constexpr int Count = Own::Outer / 16, Size = sizeof(*Own::stages);
  static_assert(Gathered < 0 || Own::Inner * Size == 128);

  const Arrays& arrays;
  const TableSizes& sizes;
  int rows[Count];  // of the table, for this thread's lines, or -1 for a line of zeros

  // Starts to load the positions of the lines from `first`, of which those from `start` to `end` exist.
  __device__ __forceinline__ void look_up(int first, int start, int end) {
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const int line = first + threadIdx.x / 8 + 16 * n;
      rows[n] = line >= start && line < end ? arrays.positions[line] : -1;
    }
  }

  // Or those for a step of a group along K, if it has that one.
  __device__ __forceinline__ void look_up(const Work& work, int step) {
    const Stretch stretch(work, step);
    look_up(stretch.start + stretch.shift, stretch.start, work.end);
  }

  // Fills a stage with those rows, from their element `first` on.
  __device__ __forceinline__ void fill(void* stage, uint64_t* barrier, int first) const {
    const unsigned line = threadIdx.x / 8, vector = threadIdx.x % 8;
    const unsigned to = cute::cast_smem_ptr_to_uint(stage) + 128 * line + 16 * (vector ^ line % 8);
#pragma unroll
    for (int box = 0; box < Own::Boxes; ++box) {
      const int byte = first * Size + 128 * box + 16 * vector;
#pragma unroll
      for (int n = 0; n < Count; ++n) {
        const char* from = arrays.table + byte + (unsigned long long)unsigned(rows[n]) * unsigned(sizes.stride);
        asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}"
                     ::"r"(to + 128 * (box * Own::Outer + 16 * n)), "l"(from), "r"(int(rows[n] < 0 || byte >= sizes.width)) : "memory");
      }
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(cute::cast_smem_ptr_to_uint(barrier)) : "memory");
  }
};
