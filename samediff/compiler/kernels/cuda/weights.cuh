// Neighbouring weights, as floats or as the steps of a scale, and their product with a vector.

template <class Wide, class T, int N>
__device__ inline Wide with_product(Wide total, Pack<T, N> x, Pack<T, N> weights) {
#pragma unroll
  for (int e = 0; e < N; e++) total = fma(widen(x.at[e]), widen(weights.at[e]), total);
  return total;
}

// Eight integers of so many bits, of which 0 - LEAST is the least.
template <int BITS, int LEAST> struct Steps {
  Pack<unsigned, BITS / 4> words;
  float scale, zero;

  __device__ static Steps at(const void* all, int64 place, bool exists, float scale, float zero) {
    return {load_if<BITS / 4>(exists, (const unsigned*)all + place / (32 / BITS)), scale, zero};
  }
};

// A byte in the last places of 2²³ is that much more. This is quicker than a conversion.
template <class T, int BITS, int LEAST>
__device__ inline float with_product(float total, Pack<T, 8> x, Steps<BITS, LEAST> weights) {
  const float offset = 8388608.f + LEAST + weights.zero;
  float sum = 0;
#pragma unroll
  for (int e = 0; e < 8; e++) {
    const unsigned word = weights.words.at[e * BITS / 32];
    const unsigned bytes = BITS == 8 ? word : word >> e % 2 * 4 & 0x0f0f0f0f;
    const unsigned bits = __byte_perm(bytes ^ LEAST * 0x01010101u, 0x4b000000, 0x7440 + e * BITS / 8 % 4);
    sum = fma(widen(x.at[e]), __uint_as_float(bits) - offset, sum);
  }
  return fma(sum, weights.scale, total);
}
