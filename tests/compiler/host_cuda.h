// Enough of CUDA to run our kernels on a CPU. Blocks run in turn, each thread as a real thread.

#include <barrier>
#include <bit>
#include <cmath>
#include <thread>
#include <utility>
#include <vector>

using namespace std;

#define __device__
#define __global__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads)

struct Place { unsigned x; };
static thread_local Place threadIdx;
static Place blockIdx;
static barrier<>* block_barrier;

inline void __syncthreads() { block_barrier->arrive_and_wait(); }
inline float __uint_as_float(unsigned x) { return bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return bit_cast<unsigned>(x); }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }

// The prelude comes here.

inline float widen(float16 x) { return bit_cast<_Float16>(x.bits); }
template <> inline float16 narrow(float x) { return {bit_cast<unsigned short>((_Float16)x)}; }

// The kernel comes here.

template <class... Pointers, size_t... i>
void call(void (*kernel)(Pointers...), void** arrays, index_sequence<i...>) {
  kernel((Pointers)arrays[i]...);
}

template <class... Pointers> void call(void (*kernel)(Pointers...), void** arrays) {
  call(kernel, arrays, index_sequence_for<Pointers...>());
}

extern "C" void launch(void** arrays, unsigned blocks, unsigned threads) {
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    barrier<> meeting(threads);
    block_barrier = &meeting;
    vector<jthread> running;
    for (unsigned i = 0; i < threads; i++) {
      running.emplace_back([=] {
        threadIdx.x = i;
        call(KERNEL, arrays);
      });
    }
  }
}
