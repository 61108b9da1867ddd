// CUTLASS's `Matmul` mainloop with another way to load its tiles: TMA's im2col mode gathers A from
// a convolution's images, and gives zeros for their padding and beyond their last channel. B is a
// matrix of the filters for each tap.
struct Mainloop : Matmul {
  struct Params : Matmul::Params {
    alignas(128) Windows windows;  // in the last 128 bytes
  };
  static_assert(sizeof(Windows) <= 128);

  template <class Operands, class Place, class Steps>
  __device__ void load(const Params& params, MainloopPipeline pipeline, PipelineState state, const Operands&,
                       const Place& place, Steps first_step, int steps, int, unsigned, TensorStorage& tensors) {
    using namespace cute;
    static_assert(ClusterN == 1, "only the filters are multicast");
    constexpr int TileM = size<0>(TileShape{}), TileN = size<1>(TileShape{}), Step = size<2>(TileShape{});
    constexpr auto Hint = uint64_t(TMA::CacheHintSm90::EVICT_NORMAL);
    if (!elect_one_sync()) return;
    const auto [image, at] = params.windows.corner(get<0>(place) * TileM);
    const int share = blockIdx.x * (TileN / ClusterM), filter = get<1>(place) * TileN + share;
    const void *images = params.tma_load_a.get_tma_descriptor(), *filters = params.tma_load_b.get_tma_descriptor();

#pragma unroll 1
    for (int step = *first_step; step < *first_step + steps; ++step, ++state) {
      const auto [panel, tap, by] = params.windows.tap(step);
      const int channel = panel * Step;
      void* a = tensors.smem_A.data() + state.index() * TileM * Step;
      void* b = tensors.smem_B.data() + (state.index() * TileN + share) * Step;
      pipeline.producer_acquire(state);
      auto* barrier = pipeline.producer_get_barrier(state);
      if (params.windows.is_3d)
        SM90_TMA_LOAD_IM2COL_5D::copy(images, barrier, a, channel, at[0], at[1], at[2], image, by[0], by[1], by[2]);
      else
        SM90_TMA_LOAD_IM2COL_4D::copy(images, barrier, a, channel, at[0], at[1], image, by[0], by[1]);
      if constexpr (ClusterM > 1)
        SM90_TMA_LOAD_MULTICAST_3D::copy(filters, barrier, (1 << ClusterM) - 1, Hint, b, channel, filter, tap);
      else
        SM90_TMA_LOAD_3D::copy(filters, barrier, Hint, b, channel, filter, tap);
    }
  }
};
