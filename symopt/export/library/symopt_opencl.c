/* The device of an OpenCL export: the caller's queue, whose kernels reach memory by buffers. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "symopt_internal.h"

#define FIRST_BUFFER_ARGUMENT 5
#define MOST_SLOTS 250                 /* a kernel takes at most 255 arguments */
#define LARGEST_FILL ((size_t)1 << 30) /* NVIDIA's driver is unreliable from 2 GiB */
#define DESCRIBE(kind, object, what, into) \
  clGet##kind##Info(object, what, sizeof(into), &(into), NULL)

/* The rows of a launch's table whose buffers fit in the arguments of one kernel. */
typedef struct {
  int launch, first, last, used;
  cl_mem slots[MOST_SLOTS];
} share;

struct symopt_device {
  cl_command_queue queue;
  cl_context context;
  cl_device_id id;
  cl_uint units;
  int on_cpu, rounds_exactly, built_flushing; /* the last is NONE until the kernels are built */
  cl_kernel *kernels;
  struct staging {
    cl_mem buffer;
    size_t capacity; /* 0 if it wraps the caller's memory, for one step */
  } *staging;        /* by input */
  int wraps_memory;
  share *shares;
  size_t share_count, share_capacity;
};

static symopt_status check(symopt *step, cl_int code, const char *action) {
  if (code == CL_SUCCESS) return SYMOPT_OK;
  return symopt_fail(step, SYMOPT_DEVICE, "OpenCL could not %s (error %d).", action, (int)code);
}

static symopt_status build(symopt *step) {
  const symopt_program *program = step->program;
  struct symopt_device *device = step->device;
  if (!program->launch_count || device->built_flushing == step->flushes_subnormals)
    return SYMOPT_OK;
  char options[128], *log = NULL;
  size_t size = 0;
  cl_int code;
  snprintf(options, sizeof options, "-w%s%s",
           step->flushes_subnormals ? " -cl-denorms-are-zero" : "",
           device->rounds_exactly ? " -cl-fp32-correctly-rounded-divide-sqrt" : "");
  cl_program built = clCreateProgramWithSource(device->context, (cl_uint)program->line_count,
                                               (const char **)program->lines, NULL, &code);
  TRY(check(step, code, "take the kernels' source"));
  code = clBuildProgram(built, 1, &device->id, options, NULL, NULL);
  for (int k = 0; !code && k < program->launch_count; ++k) {
    if (device->kernels[k]) clReleaseKernel(device->kernels[k]);
    device->kernels[k] = clCreateKernel(built, program->tables[k].name, &code);
  }
  if (code) {
    clGetProgramBuildInfo(built, device->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    if (ALLOCATE(log, size))
      clGetProgramBuildInfo(built, device->id, CL_PROGRAM_BUILD_LOG, size, log, NULL);
    symopt_fail(step, SYMOPT_DEVICE, "OpenCL could not build the kernels (error %d): %s", (int)code,
                log ? log : "");
    free(log);
  }
  clReleaseProgram(built); /* its kernels hold it */
  device->built_flushing = code ? NONE : step->flushes_subnormals;
  return code ? SYMOPT_DEVICE : SYMOPT_OK;
}

symopt_status symopt_open(symopt *step, symopt_queue queue) {
  cl_command_queue_properties properties;
  cl_device_type type;
  cl_device_fp_config floats;
  struct symopt_device *device = step->device = calloc(1, sizeof *device);
  if (!device || !ALLOCATE(device->kernels, step->program->launch_count) ||
      !ALLOCATE(device->staging, step->program->input_count))
    return symopt_out_of_memory(step);
  if (!queue) return symopt_fail(step, SYMOPT_BAD_VALUE, "The queue is NULL.");
  cl_int code = DESCRIBE(CommandQueue, queue, CL_QUEUE_PROPERTIES, properties);
  if (!code) code = DESCRIBE(CommandQueue, queue, CL_QUEUE_DEVICE, device->id);
  if (!code) code = DESCRIBE(CommandQueue, queue, CL_QUEUE_CONTEXT, device->context);
  if (!code) code = DESCRIBE(Device, device->id, CL_DEVICE_TYPE, type);
  if (!code) code = DESCRIBE(Device, device->id, CL_DEVICE_MAX_COMPUTE_UNITS, device->units);
  if (!code) code = DESCRIBE(Device, device->id, CL_DEVICE_SINGLE_FP_CONFIG, floats);
  TRY(check(step, code, "describe the queue"));
  if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
    return symopt_fail(step, SYMOPT_BAD_VALUE,
                       "The kernels of a step must run in order: pass an in-order queue.");
  TRY(check(step, clRetainCommandQueue(queue), "retain the queue"));
  device->queue = queue;
  device->on_cpu = (type & CL_DEVICE_TYPE_CPU) != 0;
  /* Unless a GPU is asked, 21 / 7 may fall short of 3. */
  device->rounds_exactly = !device->on_cpu && floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
  device->built_flushing = NONE;
  return build(step);
}

void symopt_close(symopt *step) {
  struct symopt_device *device = step->device;
  if (device->queue) {
    clFinish(device->queue);
    for (int k = 0; k < step->program->launch_count; ++k)
      if (device->kernels[k]) clReleaseKernel(device->kernels[k]);
    for (int k = 0; k < step->program->input_count; ++k) symopt_free(device->staging[k].buffer);
    clReleaseCommandQueue(device->queue);
  }
  free(device->kernels);
  free(device->staging);
  free(device->shares);
}

static void CL_CALLBACK free_pages(cl_mem buffer, void *pages) {
  (void)buffer;
  free(pages);
}

static cl_int fill_in_pieces(cl_command_queue queue, cl_mem buffer, symopt_fill fill) {
  cl_int code = CL_SUCCESS;
  for (size_t done = 0; !code && done < fill.bytes; done += LARGEST_FILL)
    code = clEnqueueFillBuffer(queue, buffer, fill.pattern, (size_t)fill.size, fill.offset + done,
                               fill.bytes - done < LARGEST_FILL ? fill.bytes - done : LARGEST_FILL,
                               0, NULL, NULL);
  return code;
}

symopt_status symopt_set_bytes(symopt *step, cl_mem buffer, const symopt_fill *fill) {
  return check(step, fill_in_pieces(step->device->queue, buffer, *fill), "set the initial state");
}

symopt_status symopt_allocate(symopt *step, size_t bytes, cl_mem *zeroed) {
  const struct symopt_device *device = step->device;
  cl_int code;
  bytes = PADDED(bytes + 1);
  /* CPU drivers allocate small pages. */
  void *pages = device->on_cpu && bytes >= HUGE_PAGE ? symopt_pages(bytes) : NULL;
  cl_mem buffer = clCreateBuffer(device->context, pages ? CL_MEM_USE_HOST_PTR : CL_MEM_READ_WRITE,
                                 bytes, pages, &code);
  if (buffer && pages) code = clSetMemObjectDestructorCallback(buffer, free_pages, pages);
  else free(pages);
  if (!code) code = fill_in_pieces(device->queue, buffer, (symopt_fill){.size = 8, .bytes = bytes});
  if (!code) code = clFinish(device->queue); /* drivers allocate on first use */
  if (code) symopt_free(buffer);
  else *zeroed = buffer;
  return code ? symopt_fail(step, SYMOPT_DEVICE, "OpenCL could not allocate %zu bytes (error %d).",
                            bytes, (int)code)
              : SYMOPT_OK;
}

void symopt_free(cl_mem own) {
  if (own) clReleaseMemObject(own);
}

void symopt_hold(cl_mem callers, int held) {
  (held ? clRetainMemObject : clReleaseMemObject)(callers);
}

symopt_status symopt_copy(symopt *step, symopt_block block, const void *from, void *to,
                          size_t bytes) {
  cl_command_queue queue = step->device->queue;
  const cl_int code =
      from ? clEnqueueWriteBuffer(queue, block.buffer, 0, block.offset, bytes, from, 0, NULL, NULL)
           : clEnqueueReadBuffer(queue, block.buffer, 0, block.offset, bytes, to, 0, NULL, NULL);
  return check(step, code, "copy a tensor");
}

symopt_status symopt_borrow(symopt *step, const symopt_entry *entry, cl_mem buffer, size_t offset,
                            uint64_t bytes, symopt_block *block) {
  const char *name = entry->tensor.name, *fault = NULL;
  cl_context context = NULL;
  cl_mem parent = NULL;
  cl_mem_flags flags = 0;
  size_t size = 0, origin = 0;
  void *host = NULL;
  if (!buffer || DESCRIBE(MemObject, buffer, CL_MEM_CONTEXT, context) ||
      DESCRIBE(MemObject, buffer, CL_MEM_SIZE, size) ||
      DESCRIBE(MemObject, buffer, CL_MEM_FLAGS, flags) ||
      DESCRIBE(MemObject, buffer, CL_MEM_OFFSET, origin) ||
      DESCRIBE(MemObject, buffer, CL_MEM_ASSOCIATED_MEMOBJECT, parent) ||
      DESCRIBE(MemObject, parent ? parent : buffer, CL_MEM_HOST_PTR, host))
    fault = "is no buffer";
  else if (context != step->device->context) fault = "belongs to another context than the queue";
  else if (flags & CL_MEM_WRITE_ONLY) fault = "is write-only";
  else if (entry->written && flags & CL_MEM_READ_ONLY) fault = "is read-only";
  else if (((uintptr_t)host + offset) % symopt_item_size(entry->tensor.dtype))
    fault = "has an offset that is no multiple of the size of an element";
  else if (step->program->group_size && (uintptr_t)host % 16)
    fault = "wraps host memory that is not aligned to 16 bytes, as the GPU schedule needs";
  if (fault) return symopt_fail(step, SYMOPT_BAD_VALUE, "The buffer for '%s' %s.", name, fault);
  if (offset > size || bytes > size - offset)
    return symopt_fail(step, SYMOPT_BAD_VALUE,
                       "'%s' needs %" PRIu64 " bytes from offset %zu, but its buffer has %zu.",
                       name, bytes, offset, size);
  *block = (symopt_block){parent ? parent : buffer, origin + offset, bytes, host};
  return SYMOPT_OK;
}

/* For a small input, a command or a buffer of its own costs more than a second copy. */
int symopt_goes_with_image(const symopt *step, const symopt_entry *entry, const symopt_feed *feed) {
  (void)entry;
  return feed->bytes <= (step->device->on_cpu ? 8u << 10 : 64u << 10);
}

/* A CPU reads a large input where it lies. Another device gets a copy. */
symopt_status symopt_stage(symopt *step, int input, const symopt_feed *feed, symopt_block *block) {
  const symopt_tensor *tensor = &step->program->inputs[input].tensor;
  struct staging *staging = step->device->staging + input;
  const size_t alignment = step->program->group_size ? 16 : symopt_item_size(tensor->dtype);
  const int in_place = step->device->on_cpu && (uintptr_t)feed->data % alignment == 0;
  cl_int code = CL_SUCCESS;
  if (in_place || staging->capacity < feed->bytes) {
    symopt_free(staging->buffer);
    const size_t bytes = feed->bytes + (staging->capacity && !in_place ? feed->bytes / 2 : 0);
    const cl_mem_flags flags = CL_MEM_READ_ONLY | (in_place ? CL_MEM_USE_HOST_PTR : 0);
    void *host = in_place ? (void *)feed->data : NULL;
    staging->buffer = clCreateBuffer(step->device->context, flags, bytes, host, &code);
    staging->capacity = in_place || code ? 0 : bytes;
    step->device->wraps_memory |= in_place;
  }
  if (code)
    return symopt_fail(step, SYMOPT_DEVICE,
                       "OpenCL could not take the %zu bytes of '%s' (error %d).", feed->bytes,
                       tensor->name, (int)code);
  *block = (symopt_block){staging->buffer, 0, in_place * feed->bytes, in_place ? feed->data : NULL};
  return in_place ? SYMOPT_OK : symopt_copy(step, *block, feed->data, NULL, feed->bytes);
}

/* Writes the next row of the share's table, unless the row needs too many other buffers. */
static int add_row(symopt *step, share *rows) {
  const symopt_program *program = step->program;
  const symopt_table *table = program->tables + rows->launch;
  const int64_t word = program->launches[rows->launch].tensors_at / 8 + rows->last * table->columns;
  int used = rows->used;
  for (int k = 0; k < table->operands; ++k) {
    const symopt_block *block = step->blocks + table->regions[rows->last * table->operands + k];
    int slot = used - 1;
    while (slot >= 0 && rows->slots[slot] != block->buffer) --slot;
    if (slot < 0 && used == program->slots) return 0;
    if (slot < 0) rows->slots[slot = used++] = block->buffer;
    ((uint64_t *)step->image)[word + k] =
        ((uint64_t)slot << program->slot_shift) + block->offset + program->image[word + k];
  }
  rows->used = used;
  return ++rows->last;
}

symopt_status symopt_link(symopt *step) {
  const symopt_program *program = step->program;
  struct symopt_device *device = step->device;
  device->share_count = 0;
  for (int k = 0; k < program->launch_count; ++k)
    for (int row = 0; row < program->launches[k].rows;) {
      if (device->share_count == device->share_capacity) {
        share *shares = realloc(device->shares, (2 * device->share_count + 4) * sizeof *shares);
        if (!shares) return symopt_out_of_memory(step);
        device->shares = shares;
        device->share_capacity = 2 * device->share_count + 4;
      }
      share *rows = device->shares + device->share_count++;
      *rows = (share){k, row, row, 1, {step->tables}};
      while (rows->last < program->launches[k].rows && add_row(step, rows)) continue;
      if (rows->last == row)
        return symopt_fail(
            step, SYMOPT_BAD_VALUE,
            "One tensor's work in %s needs more than the %d buffers that a kernel takes.",
            program->tables[k].name, program->slots);
      row = rows->last;
    }
  return SYMOPT_OK;
}

static cl_int enqueue(const symopt *step, const share *rows) {
  const symopt_program *program = step->program;
  const symopt_launch *launch = program->launches + rows->launch;
  const symopt_table *table = program->tables + rows->launch;
  cl_kernel kernel = step->device->kernels[rows->launch];
  const cl_long tables[] = {launch->tensors_at, launch->scalars_at, launch->tickets_at};
  const cl_int range[] = {rows->first, rows->last};
  cl_int code = CL_SUCCESS;
  for (cl_uint k = 0; !code && k < 3; ++k)
    code = clSetKernelArg(kernel, k, sizeof *tables, tables + k);
  for (cl_uint k = 0; !code && k < 2; ++k)
    code = clSetKernelArg(kernel, 3 + k, sizeof *range, range + k);
  for (int k = 0; !code && k < program->slots; ++k)
    code = clSetKernelArg(kernel, (cl_uint)(FIRST_BUFFER_ARGUMENT + k), sizeof(cl_mem),
                          k < rows->used ? rows->slots + k : NULL);
  if (code) return code;
  const uint64_t *first_chunks = program->image + launch->tensors_at / 8 + table->operands;
  const size_t chunks =
      first_chunks[rows->last * table->columns] - first_chunks[rows->first * table->columns];
  const size_t most = program->group_size ? chunks : step->device->units;
  const size_t local = program->group_size ? (size_t)program->group_size : 1;
  const size_t all = (chunks < most ? chunks : most) * local;
  return clEnqueueNDRangeKernel(step->device->queue, kernel, 1, NULL, &all, &local, 0, NULL, NULL);
}

symopt_status symopt_start_kernels(symopt *step) {
  TRY(build(step));
  for (size_t k = 0; k < step->device->share_count; ++k)
    TRY(check(step, enqueue(step, step->device->shares + k), "launch a kernel"));
  return SYMOPT_OK;
}

symopt_status symopt_wait(symopt *step) {
  struct symopt_device *device = step->device;
  const cl_int code = clFinish(device->queue);
  for (int k = 0; device->wraps_memory && k < step->program->input_count; ++k)
    if (!device->staging[k].capacity) {
      symopt_free(device->staging[k].buffer);
      device->staging[k].buffer = NULL;
    }
  device->wraps_memory = 0;
  return check(step, code, "finish its work");
}
