/* Runs the steps that check.bin records, and compares with what the NumPy evaluator computed.

   With OpenCL, SYMOPT_DEVICE may hold cpu, gpu, or part of a device's name. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "symopt.h"

static symopt *step;
static FILE *recording;
static uint64_t compared, failures;
static char name[1024] = "the host"; /* of the device */

static void require(int condition, const char *message) {
  if (condition) return;
  fprintf(stderr, "example: %s\n", message);
  exit(EXIT_FAILURE);
}

static void call(symopt_status status) { require(status == SYMOPT_OK, symopt_error(step)); }

static void *allocate(size_t bytes) {
  void *memory = malloc(bytes + 1);
  require(memory != NULL, "out of memory");
  return memory;
}

#if SYMOPT_HOST
static symopt_queue open_queue(void) { return 0; }
static void close_queue(symopt_queue queue) { (void)queue; }
#else
#define MOST 16

static char *lowered(char *text) {
  for (char *letter = text; *letter; ++letter) *letter = (char)tolower((unsigned char)*letter);
  return text;
}

static cl_device_id choose_device(void) {
  char wanted[256];
  cl_platform_id platforms[MOST];
  cl_device_id devices[MOST], chosen = NULL;
  cl_uint platform_count = 0;
  snprintf(wanted, sizeof wanted, "%s", getenv("SYMOPT_DEVICE") ? getenv("SYMOPT_DEVICE") : "");
  lowered(wanted);
  clGetPlatformIDs(MOST, platforms, &platform_count);
  for (cl_uint p = 0; p < platform_count && p < MOST; ++p) {
    cl_uint count = 0;
    clGetDeviceIDs(platforms[p], CL_DEVICE_TYPE_ALL, MOST, devices, &count);
    for (cl_uint d = 0; d < count && d < MOST; ++d) {
      cl_device_type type = 0;
      if (clGetDeviceInfo(devices[d], CL_DEVICE_NAME, sizeof name, name, NULL)) continue;
      clGetDeviceInfo(devices[d], CL_DEVICE_TYPE, sizeof type, &type, NULL);
      const int fits = !strcmp(wanted, "cpu")   ? (type & CL_DEVICE_TYPE_CPU) != 0
                       : !strcmp(wanted, "gpu") ? (type & CL_DEVICE_TYPE_GPU) != 0
                                                : strstr(lowered(name), wanted) != NULL;
      if (fits && type & CL_DEVICE_TYPE_GPU) return devices[d];
      if (fits && !chosen) chosen = devices[d];
    }
  }
  require(chosen || !*wanted, "no OpenCL device fits SYMOPT_DEVICE");
  require(chosen != NULL, "no OpenCL device: install a driver, such as pocl-opencl-icd");
  return chosen;
}

static symopt_queue open_queue(void) {
  cl_device_id device = choose_device();
  clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, NULL);
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = context ? clCreateCommandQueue(context, device, 0, NULL) : NULL;
  require(queue != NULL, "cannot create an OpenCL queue");
  clReleaseContext(context); /* the queue holds it */
  return queue;
}

static void close_queue(symopt_queue queue) { clReleaseCommandQueue(queue); }
#endif

static void read_bytes(void *data, size_t bytes) {
  require(fread(data, 1, bytes, recording) == bytes, "check.bin ends too early");
}

static uint64_t read_number(void) {
  uint64_t number;
  read_bytes(&number, sizeof number);
  return number;
}

/* An input is recorded as its size, a pattern that repeats, and if it is sparse its indices. */
static symopt_feed read_feed(const symopt_tensor *input) {
  const size_t bytes = read_number(), period = read_number();
  require(period <= bytes && (period || !bytes), "check.bin is damaged");
  char *data = allocate(bytes);
  read_bytes(data, period);
  for (size_t at = period; at < bytes; at += period)
    memcpy(data + at, data, bytes - at < period ? bytes - at : period);
  if (!input->sparse) return symopt_from_host(data, bytes);
  const size_t rows = read_number();
  int64_t *indices = allocate(rows * sizeof *indices);
  read_bytes(indices, rows * sizeof *indices);
  return symopt_sparse_rows(indices, rows, symopt_from_host(data, bytes));
}

static double element(symopt_dtype dtype, const void *data, size_t bytes, uint64_t index) {
  const size_t size = dtype == SYMOPT_FLOAT32 ? 4 : dtype == SYMOPT_BOOL ? 1 : 8;
  require(index < bytes / size, "check.bin is damaged");
  switch (dtype) {
    case SYMOPT_FLOAT32: return ((const float *)data)[index];
    case SYMOPT_FLOAT64: return ((const double *)data)[index];
    case SYMOPT_INT64: return (double)((const int64_t *)data)[index];
    default: return ((const unsigned char *)data)[index];
  }
}

/* A result is recorded as samples, and how many of them a rounding decision may move. */
static void compare(const char *tensor, symopt_dtype dtype, const void *data, size_t bytes) {
  const uint64_t count = read_number(), allowed = read_number();
  uint64_t misses = 0;
  for (uint64_t k = 0; k < count; ++k) {
    const uint64_t index = read_number();
    double expected, tolerance;
    read_bytes(&expected, sizeof expected);
    read_bytes(&tolerance, sizeof tolerance);
    const double actual = element(dtype, data, bytes, index);
    const int agrees = actual == expected || fabs(actual - expected) <= tolerance ||
                       (isnan(actual) && isnan(expected));
    if (!agrees && misses++ == allowed)
      printf("%s[%" PRIu64 "] is %.9g, but should be %.9g\n", tensor, index, actual, expected);
  }
  compared += count;
  failures += misses > allowed;
}

static void take_step(void) {
  const symopt_tensor *output;
  size_t count = 0;
  const size_t batch_size = read_number();
  if (batch_size) call(symopt_set_batch_size(step, batch_size));
  while (symopt_input(step, count)) ++count;
  symopt_feed *feeds = allocate(count * sizeof *feeds);
  for (size_t k = 0; k < count; ++k) feeds[k] = read_feed(symopt_input(step, k));

  call(symopt_step(step, feeds, count));

  for (size_t k = 0; (output = symopt_output(step, k)); ++k) {
    const size_t bytes = symopt_bytes(step, output);
    void *data = allocate(bytes);
    call(symopt_read_output(step, k, data, bytes));
    compare(output->name, output->dtype, data, bytes);
    free(data);
  }
  for (size_t k = 0; k < count; ++k) {
    free((void *)feeds[k].data);
    free((void *)feeds[k].indices);
  }
  free(feeds);
}

static void check_variable(const symopt_tensor *variable) {
  const int narrow = variable->dtype >= SYMOPT_BFLOAT16 && variable->dtype <= SYMOPT_8BIT;
  size_t count = 1;
  for (int axis = 0; axis < variable->rank; ++axis) count *= (size_t)variable->shape[axis];
  const size_t bytes = narrow ? count * sizeof(float) : variable->bytes;
  void *data = allocate(bytes);
  call(narrow ? symopt_read_floats(step, variable->name, data, count)
              : symopt_read(step, variable->name, data, bytes));
  compare(variable->name, narrow ? SYMOPT_FLOAT32 : variable->dtype, data, bytes);
  free(data);
}

int main(void) {
  recording = fopen("check.bin", "rb");
  require(recording != NULL, "cannot open check.bin: run this in the exported folder");
  const uint64_t steps = read_number();
  require(steps > 0, "nothing to compare with: this was exported with no check steps");

  const symopt_queue queue = open_queue();
  call(symopt_create(&SYMOPT_PROGRAM, queue, "initial.bin", &step));
  for (uint64_t k = 0; k < steps; ++k) take_step();
  for (size_t k = 0; symopt_variable(step, k); ++k) check_variable(symopt_variable(step, k));
  symopt_destroy(step);
  close_queue(queue);
  fclose(recording);
  if (failures)
    printf("FAILED on %s: %" PRIu64 " tensors differ from the evaluator\n", name, failures);
  else
    printf("ok: %" PRIu64 " steps on %s; %" PRIu64 " samples agree with the evaluator\n", steps,
           name, compared);
  return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
