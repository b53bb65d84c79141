// Work on a matrix whose rows need only their own totals: norms, softmaxes, and their gradients.
// Sums over the rows are left as one partial sum for each block.

// Adds up the seats' sums of each column, always in the same order.
template <class T>
__device__ inline void store_sums(T* partial, const Pack<T, VEC> (&sums)[CHUNKS]) {
  __shared__ Pack<T, VEC> of_seat[SEATS][LANES];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    of_seat[SEAT][LANE] = sums[chunk];
    __syncthreads();
    for (int i = threadIdx.x; i < LANES * VEC; i += THREADS) {
      T total = 0;
      for (int seat = 0; seat < SEATS; seat++) total += of_seat[seat][i / VEC].at[i % VEC];
      const int column = chunk * LANES * VEC + i;
      if (column < WIDTH) partial[(int64)blockIdx.x * WIDTH + column] = total;
    }
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(
    $parameters) {
  constexpr int64 STEP = (int64)$blocks * SEATS;
  int64 first = (int64)blockIdx.x * SEATS;
  $setup

  do {
    // Threads past the last row repeat it, since the barriers need them.
    const bool is_real = ROWS % SEATS == 0 || first + SEAT < ROWS;
    const int64 row = is_real ? first + SEAT : ROWS - 1;
    $work
    if ($has_totals && LANES > WARP && STEP < ROWS) __syncthreads();
  } while (STEP < ROWS && (first += STEP) < ROWS);

  $finish
}
