// A kernel around CUTLASS's `Mainloop`, which is declared ahead of this text with its constants, as
// are the `Params`, the `order_of` and the `loader` of tiled.cuh or im2col.cuh.
//
// One warp loads, or four if they gather. Two warpgroups multiply: each half of every tile, or all
// of every other one.
// The kernel stores nothing. It leaves a tile in registers named `hook_...`, and splice.py puts an
// epilogue's PTX at each HOOK comment.

// NVRTC's `offsetof` is no constant expression.
#define OFFSET_OF(Type, member) size_t(__INTADDR__(&((Type*)0)->member))

struct Shared {
  char scratch[ScratchBytes];  // the epilogue's
  alignas(1024) Mainloop::TensorStorage tensors;
  Mainloop::PipelineStorage pipeline;
};
static_assert(OFFSET_OF(Shared, pipeline) + sizeof(Mainloop::PipelineStorage) <= SharedBytes);

// Says in the PTX where an operand's first tensor map goes, and the box that it must have.
template <int Side, class Own> __device__ void describe() {
  asm volatile("// OPERAND %0 %1 %2" ::"n"(int(Side * sizeof(Params::maps[0]))), "n"(Own::Inner), "n"(Own::Outer));
}

__device__ void announce(const Work& work) {
  asm volatile("mov.b32 hook_row, %0;\n\tmov.b32 hook_column, %1;\n\tmov.b32 hook_matrix, %2;"
               ::"r"(work.row), "r"(work.column), "r"(work.matrix));
  asm volatile("mov.b32 hook_start, %0;\n\tmov.b32 hook_end, %1;" ::"r"(work.start), "r"(work.end));
}

__device__ void produce(const Params& params, const Schedule& schedule, Pipeline pipeline, Shared& shared) {
  const int x = blockIdx.x, y = blockIdx.y;
  const PanelA a{shared.tensors.smem_A.data(), y * (ClusterN > 1), uint16_t((1 | 1 << ClusterM) << x)};
  const PanelB b{shared.tensors.smem_B.data(), x * (ClusterM > 1), uint16_t(3 << ClusterM * y)};
  auto state = cutlass::make_producer_start_state<Pipeline>();
  if constexpr (Grouped != None) asm volatile("griddepcontrol.wait;" ::: "memory");
  auto&& order = order_of(params, schedule);
  for (int number = blockIdx.z; number < order.total; number += gridDim.z) {
    const Work work = order[number];
    auto load = loader(params, work, a, b);
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (Gathered >= 0 || cute::elect_one_sync()) {
      auto next = state;
#pragma unroll 1
      for (int step = work.first_step; step < work.first_step + work.steps; ++step, ++next)
        load(step, next.index(), [&] { return pipeline.producer_acquire(next), pipeline.producer_get_barrier(next); });
    }
    state.advance(work.steps);
    __syncwarp();
    // Only a block's last tile has its epilogue's inputs prefetched, now that it is a few stages from
    // its end. For earlier ones, that slowed the next tile's operands, and some lines were read twice.
    if (number + gridDim.z >= order.total && threadIdx.x < 32) {
      announce(work);
      asm volatile("// HOOK prepare" ::: "memory");
    }
  }
  asm volatile("griddepcontrol.launch_dependents;");
  Mainloop().load_tail(pipeline, state);  // a block must outlast its cluster's signals to it
}

// Multiplies a tile, and calls `hand_over` once all its steps have started. A group's last tile often
// has few rows, so slabs with none are skipped. Each branch waits for its own instructions, since
// ptxas would otherwise run them all one at a time.
template <int Live, class Own, class Call>
__device__ __forceinline__ void multiply(const Own& params, const Work& work, Multiplier& multiplier, Sums& sums, Call hand_over) {
  const int first = work.row * TileM + 64 * multiplier.group;
  if constexpr (Grouped == Rows && Live > IsPingpong)
    if (work.start + first + (Live - 1) * (TileM / Slabs) >= work.end) return multiply<Live - 1>(params, work, multiplier, sums, hand_over);
  if constexpr (Summing == OnTensorCores || Live == 0)
    multiplier.start<Live>(sums, work.steps);
  else if constexpr (Summing == Promoted)
    multiplier.start_promoting<Live>(sums, work.steps, [](int) { return Unscaled(); });
  else
    multiplier.start_promoting<Live>(sums, work.steps, scale_loader<Slabs>(params, work, first + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4));
  hand_over();
  multiplier.finish(sums);
}

__device__ void consume(const Params& params, const Schedule& schedule, Pipeline pipeline, Shared& shared) {
  const int group = cutlass::canonical_warp_group_idx() - 1;
  Multiplier multiplier{pipeline, shared.tensors, IsPingpong ? 0 : group};
  asm volatile("griddepcontrol.wait;" ::: "memory");
  auto&& order = order_of(params, schedule);

  for (int number = blockIdx.z, turn = 0; number < order.total; number += gridDim.z, ++turn) {
    const Work work = order[number];
    if (IsPingpong && turn % 2 != group) {
      multiplier.skip(work.steps);
      continue;
    }

    // The groups take turns at the tensor cores, so that one's epilogue hides behind the other's tile.
    Sums sums;
    if (IsPingpong && turn > 0) cutlass::arch::NamedBarrier::sync(256, group);
    multiply<Slabs>(params, work, multiplier, sums, [&] {
      if (IsPingpong && number + gridDim.z < order.total) cutlass::arch::NamedBarrier::arrive(256, 1 - group);
    });

    cute::for_each(cute::make_seq<cute::size(Sums::layout_type{})>{}, [&](auto place) {
      asm volatile("mov.b32 hook_sum%0, %1;" ::"n"(decltype(place)::value), "f"(sums(place)));
    });
    announce(work);
    asm volatile("// HOOK finish" ::: "memory");
  }
}

extern "C" __global__ __launch_bounds__(384, 1) CLUSTER_DIMS
void fusetune_cutlass_gemm(__grid_constant__ const Params params, __grid_constant__ const Schedule schedule) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = cutlass::canonical_warp_idx_sync();
  asm volatile(".reg .b32 hook_row, hook_column, hook_matrix, hook_start, hook_end, hook_sum<192>;");
  describe<0, PanelA>(), describe<1, PanelB>();
  if (threadIdx.x == 32 && Gathered != 0) cute::prefetch_tma_descriptor(params.maps[0]);
  if (threadIdx.x == 32 && Gathered != 1) cute::prefetch_tma_descriptor(params.maps[1]);

  Pipeline::Params role;
  role.role = warp < 4 ? Pipeline::ThreadCategory::Producer : Pipeline::ThreadCategory::Consumer;
  role.is_leader = threadIdx.x == 0;
  role.num_consumers = IsPingpong ? 128 : 256;
  role.num_producers = Gathered < 0 ? 1 : 1 + 128;
  role.transaction_bytes = (Gathered != 0) * Mainloop::TmaTransactionBytesMK + (Gathered != 1) * Mainloop::TmaTransactionBytesNK;
  Pipeline pipeline(shared.pipeline, role, Mainloop::DispatchPolicy::ClusterShape{});
  if constexpr (ClusterM * ClusterN > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  } else {
    __syncthreads();
  }

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0 || Gathered >= 0) produce(params, schedule, pipeline, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume(params, schedule, pipeline, shared);
  }
}
