// A kernel around CUTLASS's `Mainloop`, which is declared ahead of this text with its constants, as
// are the `Params` and the `loader` of tiled.cuh or im2col.cuh.
//
// One warp loads, and two warpgroups multiply: each half of every tile, or all of every other one.
// The kernel stores nothing. It leaves a tile in registers named `hook_...`, and splice.py puts an
// epilogue's PTX at each HOOK comment.

// NVRTC's `offsetof` is no constant expression.
#define OFFSET_OF(Type, member) size_t(__INTADDR__(&((Type*)0)->member))

using Pipeline = Mainloop::MainloopPipeline;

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
}

__device__ void produce(const Params& params, const Schedule& schedule, Pipeline pipeline, Shared& shared) {
  const int x = blockIdx.x, y = blockIdx.y;
  const PanelA a{shared.tensors.smem_A.data(), y * (ClusterN > 1), uint16_t((1 | 1 << ClusterM) << x)};
  const PanelB b{shared.tensors.smem_B.data(), x * (ClusterM > 1), uint16_t(3 << ClusterM * y)};
  auto state = cutlass::make_producer_start_state<Pipeline>();
  for (int number = blockIdx.z; number < schedule.total; number += gridDim.z) {
    const Work work = schedule[number];
    const auto load = loader(params, work, a, b);
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (cute::elect_one_sync()) {
      auto next = state;
#pragma unroll 1
      for (int step = work.first_step; step < work.first_step + work.steps; ++step, ++next) {
        pipeline.producer_acquire(next);
        load(step, next.index(), pipeline.producer_get_barrier(next));
      }
    }
    state.advance(work.steps);
    __syncwarp();
    // Only a block's last tile has its epilogue's inputs prefetched, now that it is a few stages from
    // its end. For earlier ones, that slowed the next tile's operands, and some lines were read twice.
    if (number + gridDim.z >= schedule.total) {
      announce(work);
      asm volatile("// HOOK prepare" ::: "memory");
    }
  }
  asm volatile("griddepcontrol.launch_dependents;");
  Mainloop().load_tail(pipeline, state);  // a block must outlast its cluster's signals to it
}

__device__ void consume(const Schedule& schedule, Pipeline pipeline, Shared& shared) {
  using namespace cute;
  const int group = cutlass::canonical_warp_group_idx() - 1, thread = threadIdx.x - 128;
  Mainloop::PipelineState state;
  const Mainloop::Params unused{};
  using Sums = decltype(partition_fragment_C(Mainloop::TiledMma{}, take<0, 2>(Mainloop::TileShape{})));
  static_assert(size<2>(Sums::layout_type{}) == 1, "one instruction must span the tile's width");
  asm volatile("griddepcontrol.wait;" ::: "memory");

  for (int number = blockIdx.z, turn = 0; number < schedule.total; number += gridDim.z, ++turn) {
    const Work work = schedule[number];
    if (IsPingpong && turn % 2 != group) {
      state.advance(work.steps);
      continue;
    }

    // The groups take turns at the tensor cores, so that one's epilogue hides behind the other's tile.
    Sums sums;
    if (IsPingpong && turn > 0) cutlass::arch::NamedBarrier::sync(256, group);
    Mainloop().mma(pipeline, state, sums, work.steps, IsPingpong ? thread % 128 : thread, shared.tensors, unused);
    if (IsPingpong && number + gridDim.z < schedule.total) cutlass::arch::NamedBarrier::arrive(256, 1 - group);
    Mainloop().mma_tail(pipeline, state, work.steps);
    state.advance(work.steps);

    for_each(make_seq<size(Sums::layout_type{})>{}, [&](auto place) {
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
  asm volatile(".reg .b32 hook_row, hook_column, hook_matrix, hook_sum<192>;");
  describe<0, PanelA>(), describe<1, PanelB>();
  if (threadIdx.x == 32) cute::prefetch_tma_descriptor(params.maps[0]), cute::prefetch_tma_descriptor(params.maps[1]);

  Pipeline::Params role;
  role.role = warp < 4 ? Pipeline::ThreadCategory::Producer : Pipeline::ThreadCategory::Consumer;
  role.is_leader = threadIdx.x == 0;
  role.num_consumers = IsPingpong ? 128 : 256;
  role.transaction_bytes = Mainloop::TmaTransactionBytes;
  Pipeline pipeline(shared.pipeline, role, Mainloop::DispatchPolicy::ClusterShape{});
  if constexpr (ClusterM * ClusterN > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  } else {
    __syncthreads();
  }

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0) produce(params, schedule, pipeline, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume(schedule, pipeline, shared);
  }
}
