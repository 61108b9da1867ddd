// Scans the terms that a team's threads hold in registers. A longer row is shared by several
// blocks, which hand on their totals through global memory. The order of combining is fixed, so
// every run gives the same result.
namespace ft {

// How a scan folds its terms: the running state is just the result so far.
template <class T, class Join> struct Folding {
  using State = T;
  T none;
  Join join;
  __device__ __forceinline__ T of(T term) const { return term; }
  __device__ __forceinline__ T result(T state) const { return state; }
};
template <class T, class Join> __device__ __forceinline__ Folding<T, Join> folding(T none, Join join) { return {none, join}; }

// The same for logcumsumexp, whose state stands for peak + log(sum). That saves a logarithm in
// each join.
template <class T> struct LogSums {
  struct State { T peak, sum; };
  State none = {-__uint_as_float(0x7f800000u), 0};
  __device__ __forceinline__ State of(T term) const { return {term, 1}; }
  __device__ __forceinline__ State join(State a, State b) const {
    const T share = a.peak == b.peak ? 1 : ft::decay(-fabs(a.peak - b.peak), T(0));
    return {ft::greater(a.peak, b.peak), a.peak > b.peak ? fma(b.sum, share, a.sum) : fma(a.sum, share, b.sum)};
  }
  __device__ __forceinline__ T result(State state) const {
#ifdef __CUDACC__
    if constexpr (sizeof(T) == 4) {
      asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(state.sum));
      return fma(state.sum, 0.693147181f, state.peak);
    }
#endif
    return state.peak + log(state.sum);
  }
};

template <int N, class T> __device__ __forceinline__ void fill(T (&array)[N], T value) {
#pragma unroll
  for (T& each : array) each = value;
}

// Joins each of a thread's `totals` with those of the team's earlier threads, into `before`, and
// then with those of the whole team. With `Reversed`, the later threads count as earlier.
template <bool Reversed, int Block, int N, class Fold, int Extent, int Stride, int Lanes, class State = typename Fold::State>
__device__ __forceinline__ void over_team(State (&before)[N], State (&totals)[N], Fold fold, ft::Team<Extent, Stride, Lanes> team, char* scratch) {
  fill(before, fold.none);
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const State other = ft::from_partner(totals[n], distance * Stride);
      if (bool(team.lane() & distance) != Reversed) before[n] = fold.join(other, before[n]);
      totals[n] = fold.join(totals[n], other);
    }
  }
  if constexpr (Lanes < Extent) {
    constexpr int GROUPS = Extent / Lanes, SLOTS = Block / Lanes;
    State* const slots = (State*)scratch;
#pragma unroll
    for (int n = 0; n < N; ++n) team.post(totals[n], slots + n * SLOTS), totals[n] = fold.none;
    __syncthreads();
    const int own = team.rank() / Lanes, first = team.own_slot() - own * Stride;
#pragma unroll 8
    for (int step = 0; step < GROUPS; ++step) {
      const int group = Reversed ? GROUPS - 1 - step : step;
#pragma unroll
      for (int n = 0; n < N; ++n) {
        if (group == own) before[n] = fold.join(totals[n], before[n]);
        totals[n] = fold.join(totals[n], slots[n * SLOTS + first + group * Stride]);
      }
    }
    __syncthreads();
  }
}

// One team's part of the board, where blocks post their totals. It starts as zeros, and each word
// is posted with a flag beside it, so a reader needs no fence.
template <int N, class State, int Teams> struct Board {
  static constexpr int WORDS = (N * sizeof(State) + 3) / 4, PLACE = WORDS * Teams;
  volatile unsigned long long* cells;

  __device__ __forceinline__ void post(unsigned place, const State (&states)[N]) const {
    unsigned words[WORDS] = {};
    memcpy(words, states, sizeof states);
#pragma unroll
    for (int n = 0; n < WORDS; ++n) cells[1ull * place * PLACE + n * Teams] = 1ull << 32 | words[n];
  }

  __device__ __forceinline__ void await(unsigned place, State (&states)[N]) const {
    unsigned words[WORDS], are_posted;
    do {
      are_posted = 1;
#pragma unroll
      for (int n = 0; n < WORDS; ++n) {
        const unsigned long long cell = cells[1ull * place * PLACE + n * Teams];
        words[n] = cell, are_posted &= cell >> 32;
      }
    } while (!are_posted);
    memcpy(states, words, sizeof states);
  }
};

// Finds the `carries`: the totals of all the earlier blocks of a row, which lie along y and z.
//
// The board has a level for each base-32 digit of a block's number. The first has each block's
// totals, the next those of each 32 blocks, which the last of them posts, and so on. So a block
// joins at most 31 places on each level, and waits only for blocks that were started before it.
template <int Block, int N, class Fold, int Extent, int Stride, int Lanes, class State = typename Fold::State>
__device__ __forceinline__ void look_back(State (&carries)[N], const State (&totals)[N], Fold fold, ft::Team<Extent, Stride, Lanes> team, char* scratch, const long long* cells) {
  using Own = Board<N, State, Block / Extent>;
  unsigned count = gridDim.y * gridDim.z, number = blockIdx.z * gridDim.y + blockIdx.y, level = 0, turn = 0;
  const Own board{(unsigned long long*)cells + 1ull * blockIdx.x * (count + count / 16 + 8) * Own::PLACE + team.number()};
  State found[N], states[N];
  for (bool posts = true; posts;) {
#pragma unroll
    for (int n = 0; n < N; ++n) states[n] = fold.join(carries[n], totals[n]);
    if (team.rank() == 0) board.post(level + number, states);
    posts = number % 32 == 31;
    fill(found, fold.none);
    do {  // a block that has nothing more to post reads all the other levels at once
      for (unsigned other = (team.rank() + Extent - turn % Extent) % Extent; other < number % 32; other += Extent) {
        board.await(level + number / 32 * 32 + other, states);
#pragma unroll
        for (int n = 0; n < N; ++n) found[n] = fold.join(found[n], states[n]);
      }
      level += count, count = (count + 31) / 32, number /= 32, turn += 32;
    } while (!posts && number);
    over_team<false, Block>(states, found, fold, team, scratch);
#pragma unroll
    for (int n = 0; n < N; ++n) carries[n] = fold.join(found[n], carries[n]);
  }
}

// Scans a thread's `Unroll` vectors of `Width` terms in place. If `Inner`, a vector lies along the
// row, and the team's first vectors come before its second ones. Otherwise each lane belongs to
// another row, of which the thread has adjacent terms. `LooksBack` if a row has several blocks.
template <int Unroll, int Width, bool Inner, bool Reversed, int Block, bool LooksBack, class T, class Fold, class Threads>
__device__ __forceinline__ void scan(T (&terms)[Unroll * Width], Fold fold, Threads team, char* scratch, const long long* board) {
  using State = typename Fold::State;
  constexpr int RUNS = Inner ? Unroll : Width, LENGTH = Inner ? Width : Unroll, ROWS = Inner ? 1 : Width;
  const auto term = [&](int run, int step) -> T& {
    const int place = Inner ? run * Width + step : step * Width + (Reversed ? Width - 1 - run : run);
    return terms[Reversed ? Unroll * Width - 1 - place : place];
  };
  State before[RUNS], totals[RUNS], carries[ROWS], whole[ROWS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    totals[run] = fold.of(term(run, 0));
#pragma unroll
    for (int step = 1; step < LENGTH; ++step) totals[run] = fold.join(totals[run], fold.of(term(run, step)));
  }
  over_team<Reversed, Block>(before, totals, fold, team, scratch);
  fill(carries, fold.none), fill(whole, fold.none);
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    before[run] = fold.join(whole[run % ROWS], before[run]);
    whole[run % ROWS] = fold.join(whole[run % ROWS], totals[run]);
  }
  if constexpr (LooksBack) look_back<Block>(carries, whole, fold, team, scratch, board);
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    State state = fold.join(carries[run % ROWS], before[run]);
#pragma unroll
    for (int step = 0; step < LENGTH; ++step) term(run, step) = fold.result(state = fold.join(state, fold.of(term(run, step))));
  }
}

}  // namespace ft
