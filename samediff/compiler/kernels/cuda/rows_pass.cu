// One pass over the row, with the totals that are known so far.
#pragma unroll UNROLLED
for (int chunk = 0; chunk < CHUNKS; chunk++) {
  if (!IS_HELD && !is_in_row(chunk)) break;
  const bool counts = !IS_HELD || is_in_row(chunk), is_kept = counts && is_real;
  $packs
#pragma unroll
  for (int e = 0; e < VEC; e++) {
    const int column = start_of(chunk) + e;
    $element
  }
  $stores
}
