// Multiplies one tile, by the instructions and the layouts in shared memory that CUTLASS has chosen.
// A warpgroup has 64 rows of each of the tile's slabs.

using Sums = decltype(cute::partition_fragment_C(Mainloop::TiledMma{}, cute::take<0, 2>(Mainloop::TileShape{})));
static_assert(cute::size<2>(Sums::layout_type{}) == 1, "one instruction must span the tile's width");
constexpr int Slabs = cute::size<1>(Sums::layout_type{}), Depths = Step * sizeof(ElementA) / 32;  // the instructions along K

struct Unscaled {
  __device__ __forceinline__ float of_row(int, int) const { return 1; }
  __device__ __forceinline__ float of_column(int) const { return 1; }
};

struct Multiplier {
  Pipeline& pipeline;
  Mainloop::TensorStorage& tensors;
  const int group;  // among those that share the tile
  Mainloop::PipelineState reading, releasing;

  __device__ __forceinline__ void skip(int steps) { reading.advance(steps), releasing.advance(steps); }
  __device__ __forceinline__ void release() { pipeline.consumer_release(releasing), ++releasing; }

  // Starts a tile whose first `Live` slabs have rows, and leaves its last step under way.
  template <int Live> __device__ __forceinline__ void start(Sums& sums, int steps) {
    const auto take_step = [&](bool is_first) {
      const int stage = wait();
      if constexpr (Live > 0) {
        cute::warpgroup_fence_operand(sums), cute::warpgroup_arrive();
#pragma unroll
        for (int n = 0; n < Depths * Live; ++n) add(sums(cute::_, n % Live, 0), stage, n % Live, n / Live, is_first && n < Live);
        cute::warpgroup_commit_batch();
      } else {
        // One thread releases a stage for all four warps, so none may still have to see it arrive.
        cutlass::arch::NamedBarrier::sync(128, group);
      }
    };
    take_step(true);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      take_step(false);
      cute::warpgroup_wait<1>(), cute::warpgroup_fence_operand(sums);
      release();
    }
  }

  // Multiplies a tile of 8-bit floats. Tensor cores keep only some 14 bits of their sums, so after
  // each 128 of K those are added to float32 ones, times the scales that `scales_of(block)` loads.
  template <int Live, class Load> __device__ __forceinline__ void start_promoting(Sums& sums, int steps, Load scales_of) {
    auto part = cute::make_fragment_like(sums(cute::_, 0, 0));
    constexpr int Blocks = Depths / 4;
    decltype(scales_of(0)) current[Blocks], next[Blocks];
#pragma unroll
    for (int block = 0; block < Blocks; ++block) next[block] = scales_of(block);
    cute::clear(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int block = 0; block < Blocks; ++block) current[block] = next[block], next[block] = scales_of((step + 1) * Blocks + block);
      const int stage = wait();  // which ptxas moves no load past
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        const auto& scales = current[block];
#pragma unroll
        for (int slab = 0; slab < Live; ++slab) {
          cute::warpgroup_fence_operand(part), cute::warpgroup_arrive();
#pragma unroll
          for (int n = 0; n < 4; ++n) add(part, stage, slab, 4 * block + n, n == 0);
          cute::warpgroup_commit_batch();
          cute::warpgroup_wait<0>(), cute::warpgroup_fence_operand(part);
          if (slab == Live - 1 && block == Blocks - 1 && step + 1 < steps) release();
#pragma unroll
          for (int column = 0; column < TileN / 4; ++column) {
            const float of_column = scales.of_column(column);
#pragma unroll
            for (int row = 0; row < 2; ++row) {
              const int place = column / 2 * 4 + 2 * row + column % 2;
              sums(place, slab, 0) = fmaf(part(place), scales.of_row(slab, row) * of_column, sums(place, slab, 0));
            }
          }
        }
      }
    }
  }

  // Waits for the last step of either.
  __device__ __forceinline__ void finish(Sums& sums) {
    cute::warpgroup_wait<0>(), cute::warpgroup_fence_operand(sums);
    release();
  }

 private:
  __device__ __forceinline__ int wait() {
    const int stage = reading.index();
    pipeline.consumer_wait(reading, pipeline.consumer_try_wait(reading)), ++reading;
    return stage;
  }

  template <class Into> __device__ __forceinline__ void add(Into&& into, int stage, int slab, int depth, bool starts_anew) const {
    using namespace cute;
    Mainloop::TiledMma mma;
    const auto own = mma.get_slice(128 * group);
    const auto a = own.make_fragment_A(own.partition_A(make_tensor(make_smem_ptr(tensors.smem_A.data()), Mainloop::SmemLayoutA{})));
    const auto b = own.make_fragment_B(own.partition_B(make_tensor(make_smem_ptr(tensors.smem_B.data()), Mainloop::SmemLayoutB{})));
    mma.accumulate_ = starts_anew ? GMMA::ScaleOut::Zero : GMMA::ScaleOut::One;
    gemm(mma, a(_, slab, depth, stage), b(_, 0, depth, stage), into);
  }
};
