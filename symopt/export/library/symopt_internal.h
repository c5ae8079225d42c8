/* The form of the tables in symopt_program.c, and what the library's files share. */
#ifndef SYMOPT_INTERNAL_H
#define SYMOPT_INTERNAL_H

#include "symopt.h"

#define SYMOPT_FORMAT 1
#define SYMOPT_MOST_SLOTS 250 /* a kernel takes at most 255 arguments */
#define NONE (-1)

/* A scalar on the host: a constant, a hyperparameter, a count, a flag or a result. */
typedef union {
  int64_t i64;
  double f64;
  float f32;
  int32_t i32;
  unsigned char flag;
} symopt_value;

/* factor * (the batch size)**power */
typedef struct {
  uint64_t factor;
  int power;
} symopt_length;

/* How the codes of 8-bit state are spaced. */
typedef struct {
  int block, knee, largest, shift, coarser;
} symopt_taper;

typedef struct {
  symopt_tensor tensor;
  symopt_taper taper;
  int region;       /* where it is on the device, */
  int value;        /* or on the host; for an input, whether it was fed */
  int keys;         /* the region of an input's sorted indices */
  int64_t limit;    /* which its indices stay below, */
  const char *unit; /* and what that counts */
  int written;      /* whether steps update it */
  int from_file;    /* whether initial.bin holds its first value */
  int need_count;   /* the inputs without which an output is not computed */
  const int *needs;
} symopt_entry;

/* Memory with one address. It lies in an arena, unless it is fed, attached or batched. */
typedef struct {
  int arena;
  uint64_t offset;
} symopt_region;

/* The size of a region, or the table entry at a byte offset, if it follows the batch size. */
typedef struct {
  uint64_t where;
  symopt_length length;
} symopt_batched;

/* Bytes of an arena that do not start as zero. */
typedef struct {
  int arena, size;
  uint64_t offset, bytes;
  unsigned char pattern[8];
} symopt_fill;

typedef struct {
  const char *name;
  int value;
  double least, most;
  const char *range;
  int excluded_count; /* numbers that would need other kernels */
  const double *excluded;
  const char *fixed; /* or why it cannot change at all */
} symopt_hyper;

/* A row of `table` is one tensor's work. Its first columns are offsets in `regions`. */
typedef struct {
  const char *name;
  int rows, columns, operands;
  const int64_t *table;
  const int *regions;
  uint64_t tensors_at, scalars_at, tickets_at;
} symopt_kernel;

/* Why the host's arithmetic refused a step. */
typedef struct {
  const char *label, *range;
  double value;
} symopt_refusal;

/* The same scalar arithmetic for several members. */
typedef struct {
  int (*compute)(const symopt_value *in, symopt_value *out, symopt_refusal *refusal);
  int late;      /* it needs values from the device */
  int to_tables; /* or else to the values */
  int members, inputs, results;
  const int *leaves;         /* members x inputs: positions among the values */
  const uint64_t *member_at; /* where each member's results go, in bytes, */
  const int (*fields)[2];    /* and the offset and the size of each result there */
} symopt_batch;

struct symopt_program {
  const char *fingerprint; /* with which initial.bin starts */
  const char *build_options;
  int group_size; /* 0 for the CPU schedule */
  int groups_per_unit, slots, slot_shift;
  uint64_t table_bytes;
  int readback_region, readback_value, readback_count;
  int widest_batch;
  int batch_size_value;
  uint64_t largest_batch_size; /* 0 if no length follows it */
  int line_count, variable_count, input_count, output_count, hyper_count, value_count;
  int arena_count, region_count, fill_count, kernel_count, batch_count;
  int batched_region_count, batched_entry_count;
  const char *const *lines;
  const symopt_entry *variables; /* sorted by name */
  const symopt_entry *inputs, *outputs;
  const symopt_hyper *hypers;
  const symopt_value *values;
  const uint64_t *arenas;
  const symopt_region *regions;
  const symopt_fill *fills;
  const symopt_kernel *kernels;
  const symopt_batch *batches;
  const symopt_batched *batched_regions, *batched_entries;
};

/* Where a region is now. `buffer` is never a sub-buffer. */
typedef struct {
  cl_mem buffer;
  uint64_t offset;
  uint64_t bytes;   /* 0 unless it is the caller's memory, which may overlap */
  const char *host; /* the caller's memory behind the buffer, if any */
} symopt_block;

/* The rows of a kernel's table whose buffers fit in the arguments of one launch. */
typedef struct {
  int kernel, first, last, used;
  cl_mem slots[SYMOPT_MOST_SLOTS];
} symopt_launch;

/* A buffer for an input that is fed from the host. */
typedef struct {
  cl_mem buffer;
  size_t capacity; /* 0 if it wraps the caller's memory, for one step */
} symopt_staging;

enum { VARIABLE_READY, VARIABLE_UNSET, VARIABLE_ATTACHED };

struct symopt {
  const symopt_program *program;
  cl_command_queue queue;
  cl_context context;
  cl_uint units;
  int on_cpu, created, prepared, linked, has_outputs;
  cl_program built;
  cl_kernel *kernels;
  cl_mem *arenas;
  symopt_block *blocks;
  char *variable_states;
  /* A step reads `current` and writes `results`, which become `values` if it succeeds. */
  symopt_value *values, *current, *results, *work;
  symopt_staging *staging;
  symopt_launch *launches;
  size_t launch_count, launch_capacity;
  /* The tables, and after them this step's keys and small inputs, go to the device as one copy. */
  cl_mem tables;
  char *mirror;
  size_t capacity, used, changed_from;
  cl_mem batched; /* holds the regions that follow the batch size */
  size_t batch_size, batch_capacity;
  uint64_t *spare_keys;
  size_t spare_count;
  char error[4096];
};

#define TRY(call)                       \
  do {                                  \
    const symopt_status tried = (call); \
    if (tried) return tried;            \
  } while (0)

#ifdef __GNUC__
__attribute__((format(printf, 3, 4)))
#endif
symopt_status symopt_fail(symopt *step, symopt_status status, const char *format, ...);
symopt_status symopt_check(symopt *step, cl_int code, const char *action);
symopt_status symopt_out_of_memory(symopt *step);
size_t symopt_item_size(symopt_dtype dtype);
size_t symopt_padded(size_t bytes);
void symopt_write_table(symopt *step, size_t at, const void *data, size_t bytes);

symopt_status symopt_find(symopt *step, const char *name, const symopt_entry **entry, char **state);
symopt_status symopt_load_initial(symopt *step, const char *path);
symopt_status symopt_zeroed_buffer(symopt *step, size_t bytes, cl_mem *buffer);
symopt_status symopt_ensure_region(symopt *step, int region);
symopt_status symopt_borrow(symopt *step, const symopt_entry *entry, cl_mem buffer, size_t offset,
                            uint64_t bytes, symopt_block *block);
void symopt_place(symopt *step, int region, symopt_block block);
symopt_status symopt_refuse_overlap(symopt *step);

symopt_status symopt_resize(symopt *step, size_t batch_size);
symopt_status symopt_place_feeds(symopt *step, const symopt_feed *feeds);
void symopt_release_feeds(symopt *step);

#endif
