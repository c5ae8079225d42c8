/* What the launcher of a step needs to know: a launch plan, as C. Names that end in `_at` are byte
   offsets in the plan's image, which must be aligned to 8 bytes. */
#ifndef SYMOPT_LAUNCHER_H
#define SYMOPT_LAUNCHER_H

#include <stdint.h>

typedef union {
  int64_t i64;
  double f64;
  float f32;
  int32_t i32;
  int flag;
} symopt_value;

/* A value that is outside its range. */
typedef struct {
  const char *label, *range;
  double value;
} symopt_refusal;

typedef struct {
  void (*kernel)(const void *tensors, const void *scalars, int64_t rows, int64_t first_chunk,
                 int64_t last_chunk);
  int64_t tickets_at, tensors_at, scalars_at, rows, chunks;
} symopt_launch;

typedef struct {
  /* Returns 1 if it refuses. */
  int (*compute)(const symopt_value *leaves, symopt_value *results, symopt_refusal *refusal);
  int64_t late, members, leaves, results;
  const int64_t *leaves_at, *results_at; /* a row for each member */
  const int64_t *result_bytes;
} symopt_calculation;

/* Copies of one value each. */
typedef struct {
  int64_t count;
  struct symopt_copy {
    void *to;
    const void *from;
  } const *each;
} symopt_copies;

/* The indices of one input, as int32 or int64, and where their keys go. Two words of header and
   one for each index are the keys, and the sort needs as many again after them, or twice as
   many on several threads. */
typedef struct {
  const void *indices;
  int64_t index_bytes, count, rows;
  uint64_t *keys;
} symopt_index_list;

typedef struct {
  char *image;
  int64_t launch_count, calculation_count;
  const symopt_launch *launches;
  const symopt_calculation *calculations;
  symopt_copies variables, readbacks, assigned; /* into the image, into it, and out of it */
  int64_t flushes_subnormals;
  int64_t most_threads; /* caps OpenMP's own count */
  int64_t shares_threads; /* with other code, whose team must keep its size */
  symopt_refusal refusal;
  int64_t index_list_count, has_bad_index;
  const symopt_index_list *index_lists;
} symopt_plan;

#endif
