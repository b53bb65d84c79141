// A whole loop in one launch. Its rows are independent, and each has LANES threads: one thread that
// keeps the row in registers, or a block that keeps it in shared memory.

constexpr int TRIPS = $trips, LANES = $lanes, THREADS = $threads;
constexpr int SEATS = THREADS / LANES;  // rows in a block
constexpr int AHEAD = $ahead;           // trips whose slices are fetched together
constexpr int64 ROWS = $rows;
constexpr bool REVERSE = $reverse;

__device__ inline int64 place_of(int trip) { return REVERSE ? TRIPS - 1 - trip : trip; }
__device__ inline void meet() { if (LANES > 1) __syncthreads(); }

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(
    $parameters) {
  const int lane = threadIdx.x % LANES, seat = threadIdx.x / LANES;
  const int64 row = (int64)blockIdx.x * SEATS + seat;
  if (row >= ROWS) return;

  // The row's memory, its first carries, and all that is the same in every trip, such as weights.
  $setup

  // A trip is shorter than the wait for memory, so slices are on their way while earlier ones run.
  auto fetch = [&](int first) {
#pragma unroll
    for (int slot = 0; slot < AHEAD; slot++) {
      const int64 place = place_of(minimum(first + slot, TRIPS - 1));
      $fetch
    }
  };

  fetch(0);
  for (int first = 0; first < TRIPS; first += AHEAD) {
#pragma unroll
    for (int slot = 0; slot < AHEAD; slot++) {
      $receive
    }
    meet();
    if (first + AHEAD < TRIPS) fetch(first + AHEAD);

    const int count = minimum(AHEAD, TRIPS - first);
#pragma unroll $unroll
    for (int slot = 0; slot < count; slot++) {
      const int64 place = place_of(first + slot);
      // A block reads one copy of a carry, and writes the other.
      const int now = (first + slot) % 2;
      $trip
      meet();
    }
  }

  const int now = TRIPS % 2;
  $finish
}
