// Moves the keys that count, and their values, into the holes before them. This is in place, so
// where the mask has no holes nothing moves. A warp has one place; a source of -1 makes it zeros.

constexpr int PLACES = $places, KEYS = $keys, PACKS = $packs, THREADS = $threads;
typedef Pack<unsigned, 4> Bytes;

__device__ inline void fill(Bytes* x, int64 place, int source) {
  const int64 from = place - place % KEYS + source;
  if (from == place && source >= 0) return;
  for (int i = threadIdx.x % WARP; i < PACKS; i += WARP) {
    x[place * PACKS + i] = source < 0 ? Bytes() : x[from * PACKS + i];
  }
}

extern "C" __global__ void KERNEL(const Bytes*, const Bytes*, const int* key_sources,
                                  const int* value_sources, Bytes* k, Bytes* v) {
  const int64 place = ((int64)blockIdx.x * THREADS + threadIdx.x) / WARP;
  if (place >= PLACES) return;
  fill(k, place, key_sources[place]);
  fill(v, place, value_sources[place]);
}
