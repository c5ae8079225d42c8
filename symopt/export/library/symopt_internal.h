/* The form of the tables in symopt_program.c, and what the library's files share. Names that end
   in `_at` are byte offsets in the launch plan's image. */
#ifndef SYMOPT_INTERNAL_H
#define SYMOPT_INTERNAL_H

#include "symopt.h"
#include "symopt_launcher.h"

#define SYMOPT_FORMAT 2
#define NONE (-1)
#define HUGE_PAGE ((size_t)2 << 20)
#define SYMOPT_LAUNCHER_API static inline /* Python may have loaded a launcher of its own */

/* A variable, an input or an output. */
typedef struct {
  symopt_tensor tensor;
  int region;       /* where it is on the device, */
  int64_t value_at; /* or on the host; for an input, whether it was fed */
  int keys;         /* the region of an input's sorted indices */
  int64_t limit;    /* which its indices stay below, */
  const char *unit; /* and what that counts */
  int written;      /* whether steps update it */
  int from_file;    /* whether initial.bin holds its first value */
  int need_count;   /* the inputs without which an output is not computed */
  const int *needs;
  float (*decode)(uint32_t code, uint32_t scale); /* of narrow storage, */
  size_t group;                                   /* and how many elements share a scale */
} symopt_entry;

/* Memory with one address. It lies in an arena, unless it is fed, attached or batched. */
typedef struct {
  int arena;
  uint64_t offset;
} symopt_region;

/* The size of a region, or a word of the image, that is factor * (the batch size)**power. */
typedef struct {
  uint64_t where, factor;
  int power;
} symopt_batched;

/* Bytes of an arena that do not start as zero. */
typedef struct {
  int arena, size;
  uint64_t offset, bytes;
  unsigned char pattern[8];
} symopt_fill;

typedef struct {
  const char *name;
  int64_t value_at;
  double least, most;
  double flush_floor; /* below which the step depends on subnormal numbers */
  const char *range;
  int excluded_count; /* numbers that would need other kernels */
  const double *excluded;
  const char *fixed; /* or why it cannot change at all */
} symopt_hyper;

/* Each row of a launch's tensor table starts with `operands` offsets into `regions`. */
typedef struct {
  const char *name;
  int64_t columns, operands;
  const int *regions;
} symopt_table;

struct symopt_program {
  int is_host, may_flush;
  const char *fingerprint; /* with which initial.bin starts */
  int group_size, slots, slot_shift; /* `group_size` is 0 on a CPU */
  size_t image_bytes, scalars_at, values_at, batch_size_at, readbacks_at, readback_bytes;
  int readback_region;
  uint64_t largest_batch_size; /* 0 if no length depends on it */
  int line_count, variable_count, input_count, output_count, hyper_count, assignment_count;
  int arena_count, region_count, fill_count, launch_count, calculation_count;
  int batched_region_count, batched_word_count;
  const uint64_t *image, *arenas;
  const char *const *lines;      /* of OpenCL C */
  const symopt_entry *variables; /* sorted by name */
  const symopt_entry *inputs, *outputs;
  const symopt_hyper *hypers;
  const int64_t (*assignments)[2]; /* where a host variable is, and where its next value is */
  const symopt_region *regions;
  const symopt_fill *fills;
  const symopt_launch *launches;
  const symopt_table *tables; /* one for each launch */
  const symopt_calculation *calculations;
  const symopt_batched *batched_regions, *batched_words;
};

/* Where a region is now. `buffer` is never a sub-buffer. */
typedef struct {
  symopt_buffer buffer;
  uint64_t offset;
  uint64_t bytes;   /* 0 unless it is the caller's memory, which may overlap */
  const char *host; /* the caller's memory behind the buffer, if any */
} symopt_block;

enum { VARIABLE_READY, VARIABLE_UNSET, VARIABLE_ATTACHED };

struct symopt {
  const symopt_program *program;
  struct symopt_device *device;
  int created, prepared, linked, has_outputs, flushes_subnormals;
  /* The image, and after it this step's keys and small inputs, go to `tables` as one copy. */
  char *image, *saved_values, *variable_states;
  size_t capacity, used, batch_size, batch_capacity, batched_bytes;
  symopt_buffer tables, batched, *arenas;
  symopt_block *blocks; /* by region */
  char error[4096];
};

#define TRY(call)                       \
  do {                                  \
    const symopt_status tried = (call); \
    if (tried) return tried;            \
  } while (0)
#define ALLOCATE(pointer, count) ((pointer) = calloc((size_t)(count) + 1, sizeof *(pointer)))
#define VALUE(step, at) ((symopt_value *)((step)->image + (at)))
#define PADDED(bytes) (((bytes) + 63) / 64 * 64)

#ifdef __GNUC__
__attribute__((format(printf, 3, 4)))
#endif
symopt_status symopt_fail(symopt *step, symopt_status status, const char *format, ...);
symopt_status symopt_out_of_memory(symopt *step);
size_t symopt_item_size(symopt_dtype dtype);
void *symopt_pages(size_t bytes);
void symopt_place(symopt *step, int region, symopt_block block);
symopt_status symopt_ensure_region(symopt *step, int region);
symopt_status symopt_load_initial(symopt *step, const char *path);
symopt_status symopt_resize(symopt *step, size_t batch_size);
symopt_status symopt_place_feeds(symopt *step, const symopt_feed *feeds);

/* The device, which is symopt_opencl.c or symopt_host.c. Its work is done after `symopt_wait`. */
symopt_status symopt_open(symopt *step, symopt_queue queue);
void symopt_close(symopt *step);
symopt_status symopt_allocate(symopt *step, size_t bytes, symopt_buffer *zeroed);
void symopt_free(symopt_buffer own);
void symopt_hold(symopt_buffer callers, int held);
symopt_status symopt_set_bytes(symopt *step, symopt_buffer buffer, const symopt_fill *fill);
/* Copies to the block if `from` is given, or else from the block `to` the host. */
symopt_status symopt_copy(symopt *step, symopt_block block, const void *from, void *to,
                          size_t bytes);
/* The caller's buffer as a block, if kernels may use it. */
symopt_status symopt_borrow(symopt *step, const symopt_entry *entry, symopt_buffer buffer,
                            size_t offset, uint64_t bytes, symopt_block *block);
/* An input from the host is either copied with the image, or else given a block of its own. */
int symopt_goes_with_image(const symopt *step, const symopt_entry *entry, const symopt_feed *feed);
symopt_status symopt_stage(symopt *step, int input, const symopt_feed *feed, symopt_block *block);
/* Points the tensor tables of the image at the blocks. */
symopt_status symopt_link(symopt *step);
symopt_status symopt_start_kernels(symopt *step);
symopt_status symopt_wait(symopt *step);

#endif
