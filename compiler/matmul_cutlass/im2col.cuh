// Loads a convolution's tiles. TMA's im2col mode gathers A from the images, and gives zeros for
// their padding and beyond their last channel. B is a matrix of the filters for each tap.

struct Params {
  cute::TmaDescriptor maps[2][1];
  alignas(128) Windows windows;  // in the last 128 bytes
};
static_assert(sizeof(Windows) <= 128 && ClusterN == 1, "only the filters are multicast");

template <int> void scale_loader();  // a convolution has no scales

__device__ __forceinline__ const Schedule& order_of(const Params&, const Schedule& schedule) { return schedule; }

// Returns a function that starts the loads of one step of a tile, once `acquire` has returned.
__device__ __forceinline__ auto loader(const Params& params, const Work& work, PanelA a, PanelB b) {
  const Windows::Corner corner = params.windows.corner(work.row * TileM);
  return [=, &params](int step, int stage, auto acquire) {
    uint64_t* const barrier = acquire();
    const auto [panel, tap, by] = params.windows.tap(step);
    const auto *images = params.maps[0], *filters = params.maps[1];
    const int channel = panel * Step, filter = work.column * TileN, *at = corner.at;
    if (params.windows.is_3d)
      cute::SM90_TMA_LOAD_IM2COL_5D::copy(images, barrier, a.stage(stage), channel, at[0], at[1], at[2], corner.image, by[0], by[1], by[2]);
    else
      cute::SM90_TMA_LOAD_IM2COL_4D::copy(images, barrier, a.stage(stage), channel, at[0], at[1], corner.image, by[0], by[1]);
    b.fill(stage, barrier, {filters, filter}, {filters, filter + TileN / 2}, false, channel, tap);
  };
}
