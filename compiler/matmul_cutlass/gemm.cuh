// The entry points of a built CUTLASS kernel. `Gemm` and `Element` are declared ahead of this text.

// One launch, in the order in which the Python side packs it. Strides count elements.
struct Call {
  const Element *a, *b, *bias;  // bias may be null
  Element* d;
  int64_t m, n, k, batch;
  int64_t a_leading, a_batch, b_leading, b_batch;
  int64_t multiprocessors, raster, swizzle;
};

extern "C" __global__ __launch_bounds__(Gemm::MaxThreadsPerBlock, 1)
void fusetune_cutlass_gemm(__grid_constant__ const Gemm::Params params) {
  extern __shared__ char shared[];
  Gemm()(params, shared);
}

// The layout tag has fixed one of the first two strides at 1. The other is the leading one.
template <class Stride> static Stride strides(int64_t leading, int64_t batch) {
  if constexpr (cute::is_static_v<cute::tuple_element_t<0, Stride>>) return {cute::_1{}, leading, batch};
  else return {leading, cute::_1{}, batch};
}

// Each entry point returns null, or what went wrong.
#define ENTRY_POINT extern "C" __attribute__((visibility("default"))) const char*

static const char* outcome(cudaError_t error) { return error == cudaSuccess ? nullptr : cudaGetErrorString(error); }

// Call once on each device, before the first launch.
ENTRY_POINT prepare() {
  return outcome(cudaFuncSetAttribute(
      fusetune_cutlass_gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, Gemm::SharedStorageSize));
}

ENTRY_POINT launch(const Call* call, cudaStream_t stream) {
  Gemm::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {int(call->m), int(call->n), int(call->k), int(call->batch)};
  arguments.mainloop.ptr_A = call->a;
  arguments.mainloop.dA = strides<Gemm::StrideA>(call->a_leading, call->a_batch);
  arguments.mainloop.ptr_B = call->b;
  arguments.mainloop.dB = strides<Gemm::StrideB>(call->b_leading, call->b_batch);
  arguments.epilogue.ptr_D = call->d;
  arguments.epilogue.dD = strides<Gemm::StrideD>(call->n, call->m * call->n);
  arguments.epilogue.dC = arguments.epilogue.dD;
  arguments.epilogue.thread.op_1.ptr_row = call->bias;
  arguments.hw_info.sm_count = call->multiprocessors;
  arguments.scheduler.raster_order = decltype(arguments.scheduler.raster_order)(call->raster);
  arguments.scheduler.max_swizzle_size = call->swizzle;
  if (!Gemm::can_implement(arguments)) return "CUTLASS cannot implement this problem";
  const Gemm::Params params = Gemm::to_underlying_arguments(arguments, nullptr);

  using Cluster = Gemm::ClusterShape;
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {cute::size<0>(Cluster{}), cute::size<1>(Cluster{}), 1};
  const cudaLaunchConfig_t config{
      Gemm::get_grid_shape(params), Gemm::get_block_shape(), Gemm::SharedStorageSize, stream, &cluster, 1};
  return outcome(cudaLaunchKernelEx(&config, fusetune_cutlass_gemm, params));
}
