// Finds the groups of a grouped matmul, and their tiles, from offsets that only the device knows.
namespace ft {

// Some rows, or a stretch of K.
struct Group {
  int number, start, end;
};

// `count` groups, which end at `ends`, along an axis of `limit`. One more has the rest of that axis.
// An earlier kernel has checked the ends, but whatever they are, no group lies outside the axis.
struct Groups {
  const int* ends;
  int count, limit;

  __device__ __forceinline__ Group operator[](int number) const {
    const int start = number ? end(number - 1) : 0, own = end(number);
    return {number, start, own > start ? own : start};
  }

 private:
  __device__ __forceinline__ int end(int number) const {
    const int given = number < count ? ends[number] : limit;
    return given < 0 ? 0 : given < limit ? given : limit;
  }
};

// Numbers the tiles of groups of rows, each of which has `columns` tiles for every `Height` rows. A
// whole warp must ask together, with numbers that never fall, and it takes 32 groups at a time.
template <int Height> struct GroupedTiles {
  Groups groups;
  int columns;
  int first = 0, before = 0;  // the first of those 32, and the rows of tiles before it

  // `row` counts tiles from the group's start. If there is no such tile, the group's number is -1.
  struct Found {
    Group group;
    int row, column;
  };

  // Tiles go across bands of `Band` rows of them, to share what L2 holds.
  template <int Band> __device__ __forceinline__ Found find(int number) {
    const int lane = threadIdx.x % 32, wanted = unsigned(number) / columns;
    for (; first <= groups.count; first += 32) {
      const Group own = groups[first + lane];
      unsigned ended = (own.end - own.start + Height - 1u) / Height;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) ended += __shfl_sync(~0u, ended, (lane - distance) & 31) * (lane >= distance);
      if (const int holder = __ffs(__ballot_sync(~0u, before + int(ended) > wanted)) - 1; holder >= 0) {
        const Group group{first + holder, int(__shfl_sync(~0u, own.start, holder)), int(__shfl_sync(~0u, own.end, holder))};
        const unsigned rows = (group.end - group.start + Height - 1u) / Height, start = before + __shfl_sync(~0u, ended, holder) - rows;
        const unsigned top = (wanted - start) / Band * Band, place = number - (start + top) * columns;
        const unsigned height = rows - top < Band ? rows - top : Band;
        return {group, int(top + place % height), int(place / height)};
      }
      before += __shfl_sync(~0u, ended, 31);
    }
    return {{-1, 0, 0}, 0, 0};
  }

  __device__ __forceinline__ int total() const {
    GroupedTiles all = *this;
    all.find<1>(0x7fffffff);
    return all.before * columns;
  }
};

}  // namespace ft
