// Where a convolution's windows lie in its images. A row of A is one window, and its K axis goes
// through the channels of each tap in turn.

// Each array has the width first, then the height and the depth. The fields are packed in this
// order by convolution.py.
struct Windows {
  int is_3d;
  Divisor panels;  // the steps along K in one tap
  Divisor taps[2], results[3];
  int strides[3], paddings[3], dilations[3];

  // The image, and the position in it, of a window's first tap.
  struct Corner {
    int image, at[3];
  };
  __device__ __forceinline__ Corner corner(int row) const {
    Corner found;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) found.at[axis] = results[axis].peel(row) * strides[axis] - paddings[axis];
    found.image = row;
    return found;
  }

  // What one step along K reads: a panel of the channels, so far from each window's corner.
  struct Tap {
    int panel, number, offsets[3];
  };
  __device__ __forceinline__ Tap tap(int step) const {
    Tap found;
    found.panel = panels.peel(step);
    found.number = step;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) found.offsets[axis] = (axis < 2 ? taps[axis].peel(step) : step) * dilations[axis];
    return found;
  }
};
