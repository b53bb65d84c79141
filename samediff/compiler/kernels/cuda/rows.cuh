// LANES threads share a row of a matrix, each taking VEC neighbours at a time.

constexpr int64 ROWS = $rows;
constexpr int WIDTH = $width, VEC = $vec, LANES = $lanes;
constexpr int SEATS = $seats;  // a block has a row in each
constexpr int THREADS = SEATS * LANES, CHUNKS = parts(WIDTH, LANES * VEC);
constexpr bool IS_HELD = $is_held;  // in registers; a longer row comes from the cache in each pass
constexpr int UNROLLED = IS_HELD ? CHUNKS : 2;

#define LANE int(threadIdx.x % LANES)
#define SEAT int(threadIdx.x / LANES)

__device__ inline int start_of(int chunk) { return (chunk * LANES + LANE) * VEC; }
__device__ inline bool is_in_row(int chunk) {
  return (chunk + 1) * LANES * VEC <= WIDTH || start_of(chunk) < WIDTH;
}

// A thread's part of a row.
template <class T> struct Line {
  const T* start;
  Pack<T, VEC> held[IS_HELD ? CHUNKS : 1];

  __device__ Line(const T* matrix, int64 row) : start(matrix + minimum(row, ROWS - 1) * WIDTH) {
#pragma unroll
    for (int chunk = 0; chunk < (IS_HELD ? CHUNKS : 0); chunk++) held[chunk] = fetch(chunk);
  }
  __device__ Pack<T, VEC> fetch(int chunk) const {
    return load<VEC>(start + (is_in_row(chunk) ? start_of(chunk) : 0));
  }
  __device__ Pack<T, VEC> operator[](int chunk) const {
    return IS_HELD ? held[IS_HELD ? chunk : 0] : fetch(chunk);
  }
};

// The total of a row, from that of each of its threads. Each use has shared memory of its own.
template <class T, class Merge> __device__ inline T over_row(T total, Merge merge) {
#pragma unroll
  for (int bit = 1; bit < LANES && bit < WARP; bit *= 2)
    total = merge(total, from_partner(total, bit));
  if constexpr (LANES > WARP) {
    __shared__ T of_warp[SEATS][parts(LANES, WARP)];
    if (LANE % WARP == 0) of_warp[SEAT][LANE / WARP] = total;
    __syncthreads();
    total = of_warp[SEAT][0];
#pragma unroll
    for (int warp = 1; warp < LANES / WARP; warp++) total = merge(total, of_warp[SEAT][warp]);
  }
  return total;
}
