// A depthwise convolution, with the elementwise work before and after it. With IS_POOLED it also
// leaves each tile's sum, from which the mean over an image follows.

typedef $result Result;
constexpr bool IS_POOLED = $is_pooled;

extern "C" __global__ void __launch_bounds__(THREADS, $resident) KERNEL(
    $parameters) {
  const unsigned thread = blockIdx.x * THREADS + threadIdx.x, number = thread / PACKS;
  if (number >= TILES) return;
  const int channel = thread % PACKS * VEC;
  const Tile tile(number, channel);

  $operands
  auto before = [&]($given given, int e, bool exists) -> Wide {
    $before
  };
  auto after = [&](Wide total, int e) {
    $after
  };

  Wide taps[WINDOW_HEIGHT][WINDOW_WIDTH][VEC];
#pragma unroll
  for (int tap = 0; tap < WINDOW_HEIGHT * WINDOW_WIDTH; tap++) {
    const auto pack = load<VEC>($weights + tap * CHANNELS + channel);
#pragma unroll
    for (int e = 0; e < VEC; e++)
      taps[tap / WINDOW_WIDTH][tap % WINDOW_WIDTH][e] = widen(pack.at[e]);
  }

  Wide totals[TILE_HEIGHT][TILE_WIDTH][VEC] = {};
  Pack<Wide, VEC> pooled = {};
#pragma unroll
  for (int r = 0; r < SPAN_DOWN; r++) {
    Wide row[SPAN_ACROSS][VEC];
    tile.read($source, r, row, before);
    for_taps_on(r, [&](int i, int j, int down, int across) {
#pragma unroll
      for (int e = 0; e < VEC; e++) {
        totals[i][j][e] =
            fma(taps[down][across][e], row[j * STRIDE_ACROSS + across][e], totals[i][j][e]);
      }
    });

    // The outputs whose windows end on this row are done.
    if (r < WINDOW_HEIGHT - 1 || (r - WINDOW_HEIGHT + 1) % STRIDE_DOWN) continue;
    const int i = (r - WINDOW_HEIGHT + 1) / STRIDE_DOWN;
#pragma unroll
    for (int j = 0; j < TILE_WIDTH; j++) {
      if (!tile.has_output(i, j)) continue;
      Pack<Result, VEC> results;
#pragma unroll
      for (int e = 0; e < VEC; e++) {
        const auto result = after(totals[i][j][e], e);
        results.at[e] = narrow<Result>(result);
        pooled.at[e] += result;
      }
      store(output0 + tile.output(i, j), results);
    }
  }
  if (IS_POOLED) store((Wide*)$pooled + (int64)number * CHANNELS + channel, pooled);
}
