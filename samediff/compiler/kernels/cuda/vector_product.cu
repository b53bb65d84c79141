// A few vectors times weights whose rows are the outputs, with the work before and after. A block
// makes one vector ready in shared memory, and then has a TEAM of threads for each of its outputs.
// With a gate, an output has two PARTS.

typedef $stored Stored;
typedef $wide Wide;
constexpr int OUTPUTS = $outputs, PARTS = $parts, TEAM = $team;
constexpr int TURNS = parts(WIDTH, TEAM * VEC), EARLY = TURNS < $early ? TURNS : $early;
constexpr int BLOCKS_OF_A_ROW = parts(OUTPUTS, THREADS / TEAM);

// With no such bound the compiler saves registers by putting the loads off.
extern "C" __global__ void __launch_bounds__(THREADS, 2) KERNEL(
    $parameters) {
  const int64 row = blockIdx.x / BLOCKS_OF_A_ROW, first = row;
  const int own = blockIdx.x % BLOCKS_OF_A_ROW * (THREADS / TEAM) + threadIdx.x / TEAM;
  const int output = minimum(own, OUTPUTS - 1), member = threadIdx.x % TEAM;
  auto place_in = [&](int turn) { return (turn * TEAM + member) * VEC; };
  auto exists = [&](int turn) {
    return (turn + 1) * TEAM * VEC <= WIDTH || place_in(turn) < WIDTH;
  };
  auto fetch = [&](int turn, int part) {
    const int line = part * OUTPUTS + output, column = exists(turn) ? place_in(turn) : 0;
    const int64 place = (int64)line * WIDTH + place_in(turn);
    return $weights;
  };

  // The weights are on their way while the vector is made.
  decltype(fetch(0, 0)) coming[EARLY][PARTS];
#pragma unroll
  for (int turn = 0; turn < EARLY; turn++) {
#pragma unroll
    for (int part = 0; part < PARTS; part++) coming[turn][part] = fetch(turn, part);
  }
  $operands

  __shared__ Pack<Stored, VEC> vector[WIDTH / VEC];
  {
    constexpr int64 STEP = ROWS;
    constexpr bool is_real = true;
    Stored* const output0 = vector[0].at - row * WIDTH;
    $before
  }
  __syncthreads();

  Wide totals[PARTS] = {};
#pragma unroll 1
  for (int start = 0; start < TURNS; start += EARLY) {
#pragma unroll
    for (int turn = 0; turn < EARLY; turn++) {
      const auto x = load_if<VEC>(exists(start + turn), vector[0].at + place_in(start + turn));
#pragma unroll
      for (int part = 0; part < PARTS; part++) {
        totals[part] = with_product(totals[part], x, coming[turn][part]);
        if (TURNS > EARLY) coming[turn][part] = fetch(start + EARLY + turn, part);
      }
    }
  }
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
#pragma unroll
    for (int bit = 1; bit < TEAM; bit *= 2) totals[part] += from_partner(totals[part], bit);
    totals[part] = widen(narrow<Stored>(totals[part]));
  }

  if (member == 0 && own < OUTPUTS) {
    $after
  }
}
