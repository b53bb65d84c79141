// The gradient of a depthwise convolution's weights. The tiles are dealt out in SHARES, and each
// leaves its own sum for every tap.

typedef $stored Stored;
constexpr int SHARES = $shares;

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(
    const Stored* __restrict__ x, const Stored* __restrict__ gradient, Wide* __restrict__ partial) {
  const unsigned thread = blockIdx.x * THREADS + threadIdx.x, share = thread / PACKS;
  if (share >= SHARES) return;
  const int channel = thread % PACKS * VEC;

  Pack<Wide, VEC> sums[WINDOW_HEIGHT][WINDOW_WIDTH] = {};
#pragma unroll 1
  for (unsigned number = share; number < TILES; number += SHARES) {
    const Tile tile(number, channel);
    Wide g[TILE_HEIGHT][TILE_WIDTH][VEC];
#pragma unroll
    for (int r = 0; r < SPAN_DOWN; r++) {
      // The outputs whose windows start on this row come in.
      if (const int i = r / STRIDE_DOWN; r % STRIDE_DOWN == 0 && i < TILE_HEIGHT) {
#pragma unroll
        for (int j = 0; j < TILE_WIDTH; j++) {
          const auto pack = load_if<VEC>(tile.has_output(i, j), gradient + tile.output(i, j));
#pragma unroll
          for (int e = 0; e < VEC; e++) g[i][j][e] = widen(pack.at[e]);
        }
      }
      Wide row[SPAN_ACROSS][VEC];
      tile.read(x, r, row, [](Wide given, int, bool) { return given; });
      for_taps_on(r, [&](int i, int j, int down, int across) {
#pragma unroll
        for (int e = 0; e < VEC; e++) {
          Wide& sum = sums[down][across].at[e];
          if (tile.has_output(i, j)) sum = fma(g[i][j][e], row[j * STRIDE_ACROSS + across][e], sum);
        }
      });
    }
  }

#pragma unroll
  for (int tap = 0; tap < WINDOW_HEIGHT * WINDOW_WIDTH; tap++) {
    const int64 place = (int64)share * WINDOW_HEIGHT * WINDOW_WIDTH + tap;
    store(partial + place * CHANNELS + channel, sums[tap / WINDOW_WIDTH][tap % WINDOW_WIDTH]);
  }
}
