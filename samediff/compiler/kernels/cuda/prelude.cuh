// Comes before every kernel. NVRTC has no headers here, so the 16-bit floats are our own.

typedef long long int64;
typedef unsigned long long uint64;

// How the narrow types lie in memory. Arithmetic is on what `widen` gives.
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
struct boolean { unsigned char bits; };

template <class T> __device__ inline T widen(T x) { return x; }
template <class Stored, class T> __device__ inline Stored narrow(T x) { return x; }

__device__ inline bool widen(boolean x) { return x.bits; }
template <> __device__ inline boolean narrow(bool x) { return {x}; }

#ifdef __CUDA_ARCH__
__device__ inline float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
template <> __device__ inline float16 narrow(float x) {
  float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}
#endif

__device__ inline float widen(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
template <> __device__ inline bfloat16 narrow(float x) {
  const unsigned bits = __float_as_uint(x), to_even = 0x7fff + (bits >> 16 & 1);
  return {(unsigned short)(x == x ? (bits + to_even) >> 16 : 0x7fc0)};
}

// As XLA's, these pass a NaN on.
template <class T> __device__ inline T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ inline T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ inline T sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

// As XLA's conversion, this saturates, and makes 0 of a NaN.
template <class Integer, class T> __device__ inline Integer truncated(T x) {
  const Integer most = ~0ull >> (65 - 8 * sizeof(Integer)), least = -most - 1;
  return x != x ? 0 : x >= (T)most ? most : x <= (T)least ? least : (Integer)x;
}
