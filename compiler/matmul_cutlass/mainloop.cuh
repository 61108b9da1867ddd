// A kernel around CUTLASS's `Mainloop`, which is declared ahead of this text with its constants.
//
// One warp loads, and two warpgroups multiply: each half of every tile, or all of every other one.
// The kernel stores nothing. It leaves a tile in registers named `hook_...`, and splice.py puts an
// epilogue's PTX at each HOOK comment.

// NVRTC's `offsetof` is no constant expression.
#define OFFSET_OF(Type, member) size_t(__INTADDR__(&((Type*)0)->member))

using Pipeline = Mainloop::MainloopPipeline;
using Params = Mainloop::Params;

struct Shared {
  char scratch[ScratchBytes];  // the epilogue's
  alignas(1024) Mainloop::TensorStorage tensors;
  Mainloop::PipelineStorage pipeline;
};
static_assert(OFFSET_OF(Shared, pipeline) + sizeof(Mainloop::PipelineStorage) <= SharedBytes);

// Says in the PTX where an operand's tensor map goes, and how CUTLASS expects it to cut tiles.
template <int Offset, class Operation, class Bits, class Aux>
__device__ void describe(const cute::Copy_Traits<Operation, Bits, Aux>& traits) {
  using Box = cute::remove_cvref_t<typename Aux::TmaGmemBasis>;
  using Swizzle = cute::remove_cvref_t<typename Aux::TmaSwizzle>;
  static_assert(cute::is_static_v<typename Aux::GmemStrides> && cute::rank(Box{}) == 3);
  static_assert(OFFSET_OF(cute::remove_cvref_t<decltype(traits)>, tma_desc_) == 0);
  asm volatile("// OPERAND %0 %1 %2 %3" ::"n"(Offset), "n"(int(cute::size<0>(Box{}))),
               "n"(int(cute::size<1>(Box{}))), "n"(16 << Swizzle::num_bits));
}

__device__ void announce(const Work& work) {
  asm volatile("mov.b32 hook_row, %0;\n\tmov.b32 hook_column, %1;\n\tmov.b32 hook_matrix, %2;"
               ::"r"(work.row), "r"(work.column), "r"(work.matrix));
}

__device__ void produce(const Params& params, const Schedule& schedule, Pipeline pipeline, Shared& shared) {
  using namespace cute;
  // TMA knows the true sizes, and gives zeros beyond them.
  const auto tiled = Mainloop().load_init(make_shape(INT_MAX / 2, INT_MAX / 2, INT_MAX / 2, INT_MAX), params);
  const auto a = get<0>(tiled);  // under NVRTC, a CuTe tuple has no structured binding
  const auto b = get<1>(tiled);
  auto state = cutlass::make_producer_start_state<Pipeline>();
  for (int number = blockIdx.z; number < schedule.total; number += gridDim.z) {
    const Work work = schedule[number];
    const auto operands = make_tuple(make_tensor(a(_, _, _, _, work.a_matrix).data(), a.layout()),
                                     make_tensor(b(_, _, _, _, work.b_matrix).data(), b.layout()));
    asm volatile("griddepcontrol.wait;" ::: "memory");
    Mainloop().load(params, pipeline, state, operands, make_coord(work.row, work.column, _, 0),
                    make_coord_iterator(work.first_step, INT_MAX), work.steps, threadIdx.x,
                    blockIdx.x + ClusterM * blockIdx.y, shared.tensors);
    state.advance(work.steps);
    __syncwarp();
    announce(work);
    asm volatile("// HOOK prepare" ::: "memory");  // the tile is now a few stages from its end
  }
  asm volatile("griddepcontrol.launch_dependents;");
  Mainloop().load_tail(pipeline, state);  // a block must outlast its cluster's signals to it
}

__device__ void consume(const Params& params, const Schedule& schedule, Pipeline pipeline, Shared& shared) {
  using namespace cute;
  const int group = cutlass::canonical_warp_group_idx() - 1, thread = threadIdx.x - 128;
  Mainloop::PipelineState state;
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
    Mainloop().mma(pipeline, state, sums, work.steps, IsPingpong ? thread % 128 : thread, shared.tensors, params);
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
  describe<OFFSET_OF(Params, tma_load_a)>(params.tma_load_a);
  describe<OFFSET_OF(Params, tma_load_b)>(params.tma_load_b);
  if (threadIdx.x == 32) Mainloop::prefetch_tma_descriptors(params);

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
    consume(params, schedule, pipeline, shared);
  }
}
