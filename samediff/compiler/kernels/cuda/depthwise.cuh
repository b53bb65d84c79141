// The geometry of a depthwise convolution, channels last. A thread has VEC channels of a tile of
// outputs, and goes down the inputs under it. Each is loaded once, and used by all windows over it.

typedef $wide Wide;
constexpr int IMAGES = $images, CHANNELS = $channels, VEC = $vec, THREADS = $threads;
constexpr int HEIGHT = $height, WIDTH = $width, OUT_HEIGHT = $out_height, OUT_WIDTH = $out_width;
constexpr int WINDOW_HEIGHT = $window_height, WINDOW_WIDTH = $window_width;
constexpr int STRIDE_DOWN = $stride_down, STRIDE_ACROSS = $stride_across, TOP = $top, LEFT = $left;
constexpr int TILE_HEIGHT = $tile_height, TILE_WIDTH = $tile_width;

constexpr int PACKS = CHANNELS / VEC;
constexpr int TILES_ACROSS = parts(OUT_WIDTH, TILE_WIDTH),
              TILES_DOWN = parts(OUT_HEIGHT, TILE_HEIGHT);
constexpr int TILES = IMAGES * TILES_DOWN * TILES_ACROSS;
constexpr int SPAN_DOWN = (TILE_HEIGHT - 1) * STRIDE_DOWN + WINDOW_HEIGHT;
constexpr int SPAN_ACROSS = (TILE_WIDTH - 1) * STRIDE_ACROSS + WINDOW_WIDTH;

struct Tile {
  int image, top, left, channel;

  __device__ Tile(unsigned number, int channel)
      : image(number / (TILES_DOWN * TILES_ACROSS)),
        top(number / TILES_ACROSS % TILES_DOWN * TILE_HEIGHT),
        left(number % TILES_ACROSS * TILE_WIDTH),
        channel(channel) {}

  __device__ bool has_output(int i, int j) const {
    return (OUT_HEIGHT % TILE_HEIGHT == 0 || top + i < OUT_HEIGHT) &&
           (OUT_WIDTH % TILE_WIDTH == 0 || left + j < OUT_WIDTH);
  }
  __device__ int64 output(int i, int j) const {
    const int64 corner =
        (((int64)image * OUT_HEIGHT + top) * OUT_WIDTH + left) * CHANNELS + channel;
    return corner + (i * OUT_WIDTH + j) * CHANNELS;
  }

  // One row of the inputs, after `change`. Padding is 0.
  template <class T, class Change>
  __device__ void read(const T* x, int r, Wide (&row)[SPAN_ACROSS][VEC], Change change) const {
    const int first_row = top * STRIDE_DOWN - TOP, first_column = left * STRIDE_ACROSS - LEFT;
    const T* corner =
        x + (((int64)image * HEIGHT + first_row) * WIDTH + first_column) * CHANNELS + channel;
    auto exists = [&](int c) {
      const bool is_inner_row =
          r >= TOP && (TILES_DOWN - 1) * TILE_HEIGHT * STRIDE_DOWN + r - TOP < HEIGHT;
      const bool is_inner =
          c >= LEFT && (TILES_ACROSS - 1) * TILE_WIDTH * STRIDE_ACROSS + c - LEFT < WIDTH;
      return (is_inner_row || unsigned(first_row + r) < HEIGHT) &
             (is_inner || unsigned(first_column + c) < WIDTH);
    };
    Pack<T, VEC> packs[SPAN_ACROSS];
#pragma unroll
    for (int c = 0; c < SPAN_ACROSS; c++)
      packs[c] = load_if<VEC>(exists(c), corner + (r * WIDTH + c) * CHANNELS);
#pragma unroll
    for (int c = 0; c < SPAN_ACROSS; c++) {
#pragma unroll
      for (int e = 0; e < VEC; e++) row[c][e] = change(widen(packs[c].at[e]), e, exists(c));
    }
  }
};

// Calls `meet(i, j, down, across)` for each output of a tile and each tap that is on input row `r`.
template <class Meet> __device__ inline void for_taps_on(int r, Meet meet) {
#pragma unroll
  for (int i = 0; i < TILE_HEIGHT; i++) {
    const int down = r - i * STRIDE_DOWN;
    if (down < 0 || down >= WINDOW_HEIGHT) continue;
#pragma unroll
    for (int across = 0; across < WINDOW_WIDTH; across++) {
#pragma unroll
      for (int j = 0; j < TILE_WIDTH; j++) meet(i, j, down, across);
    }
  }
}
