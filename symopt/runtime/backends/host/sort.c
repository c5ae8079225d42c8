/* From indices to keys: a count, a shift, then (row << shift | position), ascending. It is a stable
   radix sort on the bits that the rows need, so the keys are the same however the work is split. */
#define KEYS_HEADER 2
#define MOST_DIGIT_BITS 11
#define LEAST_DIGIT_BITS 6
#define MOST_DIGITS (1 << MOST_DIGIT_BITS)
#define SHORTEST_PART 8192 /* of a list that several threads sort */

/* A pass has two phases: each part counts its digits, and then moves its keys to their places. */
typedef struct {
  const symopt_index_list *list;
  int shift, passes, digit_bits, parts;
} radix_sort;

static int bit_length(uint64_t number) { return number ? 64 - __builtin_clzll(number) : 0; }

/* The list has `share` of the threads. Every part reads the counts of all, which limits them. */
static radix_sort plan_sort(const symopt_index_list *list, int64_t share) {
  const int shift = bit_length((uint64_t)list->count);
  const int bits = bit_length((uint64_t)(list->rows - 1) | 1);
  int widest = shift < MOST_DIGIT_BITS ? shift : MOST_DIGIT_BITS, parts = 1;
  if (widest < LEAST_DIGIT_BITS) widest = LEAST_DIGIT_BITS;
  while (parts < share && (parts + INT64_C(1)) * SHORTEST_PART <= list->count &&
         (int64_t)parts * parts * (MOST_DIGITS / 16) <= list->count)
    ++parts;
  const int passes = (bits + widest - 1) / widest;
  return (radix_sort){list, shift, passes, (bits + passes - 1) / passes, parts};
}

/* The keys go back and forth between their own place and the room after it. */
static uint64_t *keys_before(radix_sort sort, int pass) {
  return sort.list->keys + KEYS_HEADER + (sort.passes - pass) % 2 * sort.list->count;
}

static int64_t part_start(radix_sort sort, int part) {
  return sort.list->count * part / sort.parts;
}

/* Makes the keys and counts their lowest digits. Returns whether an index is outside the table. */
static int pack_keys(radix_sort sort, int part, uint64_t *counts) {
  const symopt_index_list list = *sort.list;
  const uint64_t mask = (UINT64_C(1) << sort.digit_bits) - 1;
  const int64_t end = part_start(sort, part + 1);
  uint64_t *keys = keys_before(sort, 0);
  for (int64_t k = part_start(sort, part); k < end; ++k) {
    const uint64_t row = (uint64_t)(list.index_bytes == 8 ? ((const int64_t *)list.indices)[k]
                                                          : ((const int32_t *)list.indices)[k]);
    if (row >= (uint64_t)list.rows) return 1;
    keys[k] = row << sort.shift | (uint64_t)k;
    ++counts[row & mask];
  }
  return 0;
}

static int count_digits(radix_sort sort, int part, int pass, uint64_t *counts) {
  __builtin_memset(counts, 0, sizeof *counts << sort.digit_bits);
  if (!pass) return pack_keys(sort, part, counts);
  const uint64_t mask = (UINT64_C(1) << sort.digit_bits) - 1, *keys = keys_before(sort, pass);
  const int64_t low = sort.shift + pass * sort.digit_bits, end = part_start(sort, part + 1);
  for (int64_t k = part_start(sort, part); k < end; ++k) ++counts[keys[k] >> low & mask];
  return 0;
}

/* `counts` has a row for each part. */
static void move_keys(radix_sort sort, int part, int pass, const uint64_t *counts) {
  const uint64_t mask = (UINT64_C(1) << sort.digit_bits) - 1, *from = keys_before(sort, pass);
  const int64_t low = sort.shift + pass * sort.digit_bits, end = part_start(sort, part + 1);
  uint64_t next[MOST_DIGITS], *to = keys_before(sort, pass + 1), start = 0;
  if (sort.parts == 1)
    for (uint64_t digit = 0; digit <= mask; start += counts[digit++]) next[digit] = start;
  else
    for (uint64_t digit = 0; digit <= mask; ++digit)
      for (int other = 0; other < sort.parts; start += counts[other++ * MOST_DIGITS + digit])
        if (other == part) next[digit] = start;
  for (int64_t k = part_start(sort, part); k < end; ++k) {
    const uint64_t key = from[k];
    to[next[key >> low & mask]++] = key;
  }
}

/* A list of one part is sorted whole in phase 0. Returns whether an index is outside the table. */
static int sort_part(radix_sort sort, int part, int phase) {
  const symopt_index_list *list = sort.list;
  if (!phase && !part) list->keys[0] = (uint64_t)list->count, list->keys[1] = (uint64_t)sort.shift;
  if (sort.parts == 1) {
    uint64_t counts[MOST_DIGITS];
    for (int pass = 0; list->count && pass < sort.passes; ++pass) {
      if (count_digits(sort, 0, pass, counts)) return 1;
      move_keys(sort, 0, pass, counts);
    }
    return 0;
  }
  uint64_t *counts = list->keys + KEYS_HEADER + 2 * list->count;
  if (phase % 2 == 0) return count_digits(sort, part, phase / 2, counts + part * MOST_DIGITS);
  move_keys(sort, part, phase / 2, counts);
  return 0;
}

/* Does one thread's work in a phase, and returns how many phases there are. With all lists laid
   end to end and cut into equal lengths, a part is the thread's in whose length its middle lies. */
static int sort_phase(symopt_plan *plan, int phase, int thread, int threads) {
  int64_t total = 1, before = 0;
  int phases = 1;
  for (int64_t k = 0; k < plan->index_list_count; ++k) total += plan->index_lists[k].count;
  for (int64_t k = 0; k < plan->index_list_count; before += plan->index_lists[k++].count) {
    const symopt_index_list *list = plan->index_lists + k;
    const radix_sort sort = plan_sort(list, (list->count * threads + total / 2) / total);
    const int own_phases = sort.parts == 1 ? 1 : 2 * sort.passes;
    if (own_phases > phases) phases = own_phases;
    for (int part = 0; phase < own_phases && part < sort.parts; ++part) {
      const int64_t middle = before + (part_start(sort, part) + part_start(sort, part + 1)) / 2;
      if (middle * threads / total == thread && sort_part(sort, part, phase))
        __atomic_store_n(&plan->has_bad_index, 1, __ATOMIC_RELAXED);
    }
  }
  return phases;
}
