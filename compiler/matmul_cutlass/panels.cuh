// One operand's pipeline stages in shared memory, as CUTLASS's `Mainloop` lays them out for TMA.

using ElementA = Mainloop::TiledMma::ValTypeA;
using ElementB = Mainloop::TiledMma::ValTypeB;
using Pipeline = Mainloop::MainloopPipeline;
constexpr auto Hint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// A stage has `Lines` by `Step` elements, in boxes that lie side by side along its contiguous axis.
// The `Sharers` blocks of a cluster each load a share of every box, and multicast it.
template <class Element, class Layout, class Atom, bool IsTransposed, int Lines, int Sharers> struct Panel {
  static constexpr int Inner = cute::size<IsTransposed ? 0 : 1>(Atom{}), Outer = IsTransposed ? Step : Lines;
  static constexpr int Boxes = Lines * Step / (Inner * Outer), Share = Outer / Sharers;
  static_assert(cute::get_nonswizzle_portion(Layout{})(IsTransposed * (Boxes - 1) * Inner, !IsTransposed * (Boxes - 1) * Inner, 1) ==
                (2 * Boxes - 1) * Inner * Outer);

  Element* stages;
  int rank;       // among the sharers
  uint16_t mask;  // of the sharers, in the cluster

  __device__ __forceinline__ Element* stage(int number) const { return stages + number * Lines * Step; }

  __device__ __forceinline__ void copy(const void* map, uint64_t* barrier, Element* to, int inner, int outer, int matrix) const {
    if constexpr (Sharers > 1) cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, mask, Hint, to, inner, outer, matrix);
    else cute::SM90_TMA_LOAD_3D::copy(map, barrier, Hint, to, inner, outer, matrix);
  }

  // Where half of a stage's lines come from.
  struct Half {
    const cute::TmaDescriptor* map;
    int line;
  };

  // Starts to fill a stage. Unless it `is_folded`, the `second` half follows the first in memory.
  __device__ __forceinline__ void fill(int number, uint64_t* barrier, Half first, Half second, bool is_folded, int k, int matrix) const {
#pragma unroll
    for (int box = 0; box < Boxes; ++box) {
      Element* const to = stage(number) + (box * Outer + rank * Share) * Inner;
      if constexpr (IsTransposed) {
        const bool is_second = 2 * box * Inner >= Lines;
        const Half own = is_second ? second : first;
        copy(own.map, barrier, to, own.line + box * Inner - is_second * Lines / 2, k + rank * Share, matrix);
      } else {
        copy(rank ? second.map : first.map, barrier, to, k + box * Inner, rank ? second.line : first.line, matrix);
        if (Sharers == 1 && is_folded) copy(second.map, barrier, to + Lines / 2 * Inner, k + box * Inner, second.line, matrix);
      }
    }
  }
};

template <class Strides> constexpr bool IsTransposed = cutlass::gemm::detail::is_mn_major<Strides>();
using PanelA = Panel<ElementA, Mainloop::SmemLayoutA, Mainloop::SmemLayoutAtomA, IsTransposed<Mainloop::StrideA>, TileM, ClusterN>;
using PanelB = Panel<ElementB, Mainloop::SmemLayoutB, Mainloop::SmemLayoutAtomB, IsTransposed<Mainloop::StrideB>, TileN, ClusterM>;
