// Copies up to RANGES ranges of memory in one launch. Each block takes CHUNK bytes of one range.
struct Table {
  const char* sources[RANGES];
  char* targets[RANGES];
  unsigned counts[RANGES];
  unsigned ends[RANGES];  // for each range, the first block after its own
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_ranges(const __grid_constant__ Table table) {
  int range = 0;
  for (int step = RANGES / 2; step > 0; step /= 2)
    if (table.ends[range + step - 1] <= blockIdx.x) range += step;
  const unsigned start = (blockIdx.x - (range ? table.ends[range - 1] : 0)) * CHUNK;
  const unsigned count = min(table.counts[range] - start, CHUNK);
  const char* __restrict__ source = table.sources[range] + start;
  char* __restrict__ target = table.targets[range] + start;

  const bool is_aligned = ((unsigned long long)source | (unsigned long long)target) % 16 == 0;
  const unsigned vectors = is_aligned ? count / 16 : 0;
  uint4 loaded[CHUNK / 16 / THREADS];
#pragma unroll
  for (unsigned n = 0; n < CHUNK / 16 / THREADS; ++n)
    if (n * THREADS + threadIdx.x < vectors) loaded[n] = ((const uint4*)source)[n * THREADS + threadIdx.x];
#pragma unroll
  for (unsigned n = 0; n < CHUNK / 16 / THREADS; ++n)
    if (n * THREADS + threadIdx.x < vectors) ((uint4*)target)[n * THREADS + threadIdx.x] = loaded[n];
#pragma unroll 8
  for (unsigned byte = vectors * 16 + threadIdx.x; byte < count; byte += THREADS) target[byte] = source[byte];
}
