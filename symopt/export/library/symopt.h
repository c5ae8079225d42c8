/* Runs a step that symopt exported. This is C99, and usable from C++.

   A call that refuses its arguments changes nothing, and symopt_error says why. Every call waits
   for its own work. One `symopt` serves one thread at a time. */
#ifndef SYMOPT_H
#define SYMOPT_H

#include <stddef.h>
#include <stdint.h>

#define SYMOPT_HOST 0 /* 1 if the kernels are plain C, and 0 if they are OpenCL */

#if SYMOPT_HOST
typedef int symopt_queue;    /* the most threads to use, or 0 for OpenMP's default */
typedef void *symopt_buffer; /* memory that the caller keeps alive */
#else
#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 120
#endif
#ifdef __APPLE__
#include <OpenCL/opencl.h>
#else
#include <CL/cl.h>
#endif
typedef cl_command_queue symopt_queue; /* which must run in order */
typedef cl_mem symopt_buffer;
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  SYMOPT_OK,
  SYMOPT_BAD_NAME,  /* nothing has this name or position */
  SYMOPT_BAD_VALUE, /* a size, an index, a buffer or a number does not fit */
  SYMOPT_NO_VALUE,  /* a variable was never set, or the last step did not compute an output */
  SYMOPT_SYSTEM,    /* memory or a file failed */
  SYMOPT_DEVICE     /* OpenCL failed; if that was within a step, its state is unknown */
} symopt_status;

/* SYMOPT_8BIT is a code for each element, and then a scale for each block of 16 within a row. */
typedef enum {
  SYMOPT_FLOAT32,
  SYMOPT_FLOAT64,
  SYMOPT_BFLOAT16,
  SYMOPT_FLOAT16,
  SYMOPT_8BIT,
  SYMOPT_BOOL,
  SYMOPT_INT32,
  SYMOPT_INT64
} symopt_dtype;

/* Elements lie in row-major order, with no gaps. Names are UTF-8. */
typedef struct {
  const char *name;
  symopt_dtype dtype;
  int rank;
  const int64_t *shape;
  const int *batch_powers; /* each length is multiplied by this power of the batch size */
  uint64_t bytes;          /* at a batch size of 1; for a sparse input, of one row */
  int sparse;
} symopt_tensor;

typedef struct symopt_program symopt_program;
typedef struct symopt symopt;

/* To link several exports, compile each symopt_program.c with -DSYMOPT_PROGRAM=a_name_of_yours. */
#ifndef SYMOPT_PROGRAM
#define SYMOPT_PROGRAM symopt_exported
#endif
extern const symopt_program SYMOPT_PROGRAM;

/* Makes a step that runs on `queue`. OpenCL builds the kernels here.

   `initial` is the path of initial.bin. With NULL, the variables that it holds must be written or
   attached before the first step. Destroy `*step` even if this fails. */
symopt_status symopt_create(const symopt_program *program, symopt_queue queue,
                            const char *initial, symopt **step);
void symopt_destroy(symopt *step);

/* Why the last call that failed did so. */
const char *symopt_error(const symopt *step);

/* Each returns NULL for a position past the last. */
const symopt_tensor *symopt_variable(const symopt *step, size_t position);
const symopt_tensor *symopt_input(const symopt *step, size_t position);
const symopt_tensor *symopt_output(const symopt *step, size_t position);
const char *symopt_hyperparameter(const symopt *step, size_t position);

/* `name` is one such as "Adam.lr" or "Adam.betas[0]", or "lr" if only one stage has that. */
symopt_status symopt_set(symopt *step, const char *name, double value);
symopt_status symopt_get(symopt *step, const char *name, double *value);

/* A weight, a state or a count, as it is stored. `bytes` must be its size. */
symopt_status symopt_read(symopt *step, const char *name, void *data, size_t bytes);
symopt_status symopt_write(symopt *step, const char *name, const void *data, size_t bytes);
/* A variable of 32 bits or fewer, decoded. `count` must be its number of elements. */
symopt_status symopt_read_floats(symopt *step, const char *name, float *values, size_t count);

/* From now on the variable is the bytes at `offset` in `buffer`, which steps update in place. */
symopt_status symopt_attach(symopt *step, const char *name, symopt_buffer buffer, size_t offset);

/* For a step whose inputs have a length of None. It holds until it is set again. */
symopt_status symopt_set_batch_size(symopt *step, size_t batch_size);
/* The size of a tensor at the current batch size. */
size_t symopt_bytes(const symopt *step, const symopt_tensor *tensor);

/* The value of one input for one step. Make it with the functions below. */
typedef struct {
  int source;
  const void *data;
  size_t bytes;
  symopt_buffer buffer;
  size_t offset;
  int sparse;
  const int64_t *indices;
  size_t rows;
} symopt_feed;

/* Integer inputs must come from the host, where their range is checked. */
symopt_feed symopt_from_host(const void *data, size_t bytes);
symopt_feed symopt_from_buffer(symopt_buffer buffer, size_t offset, size_t bytes);
/* Row k of `values` is the gradient of row indices[k]. Indices are on the host, and may repeat. */
symopt_feed symopt_sparse_rows(const int64_t *indices, size_t rows, symopt_feed values);
/* What needs this input keeps its weight, its state and its count. */
symopt_feed symopt_skip(void);

/* Takes one step, with one feed for each input in the order of symopt_input. */
symopt_status symopt_step(symopt *step, const symopt_feed *feeds, size_t count);

/* An output of the last step. */
symopt_status symopt_read_output(symopt *step, size_t position, void *data, size_t bytes);

#ifdef __cplusplus
}
#endif
#endif
