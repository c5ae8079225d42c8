/* The device of a host export: plain memory, and the launcher that runs kernels on threads. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "symopt_internal.h"
#include "symopt_launcher.inc"

#define MOST_BYTES_ALONE (512 << 10) /* below this, other threads cost more than they save */

struct symopt_device {
  int threads;
  uint64_t variable_bytes;
};

symopt_status symopt_open(symopt *step, symopt_queue threads) {
  if (threads < 0)
    return symopt_fail(step, SYMOPT_BAD_VALUE, "The number of threads is %d.", threads);
  if (!ALLOCATE(step->device, 0)) return symopt_out_of_memory(step);
  step->device->threads = threads;
  for (int k = 0; k < step->program->variable_count; ++k)
    step->device->variable_bytes += step->program->variables[k].tensor.bytes;
  return SYMOPT_OK;
}

void symopt_close(symopt *step) { (void)step; }

symopt_status symopt_allocate(symopt *step, size_t bytes, void **zeroed) {
  if (!(*zeroed = symopt_pages(bytes + 1)))
    return symopt_fail(step, SYMOPT_SYSTEM, "Cannot allocate %zu bytes.", bytes);
  memset(*zeroed, 0, bytes);
  return SYMOPT_OK;
}

void symopt_free(void *own) { free(own); }

void symopt_hold(void *callers, int held) { (void)callers, (void)held; }

symopt_status symopt_set_bytes(symopt *step, void *buffer, const symopt_fill *fill) {
  char *start = (char *)buffer + fill->offset;
  (void)step;
  memcpy(start, fill->pattern, (size_t)fill->size);
  for (size_t done = (size_t)fill->size; done < fill->bytes; done *= 2)
    memcpy(start + done, start, fill->bytes - done < done ? fill->bytes - done : done);
  return SYMOPT_OK;
}

symopt_status symopt_copy(symopt *step, symopt_block block, const void *from, void *to,
                          size_t bytes) {
  char *start = (char *)block.buffer + block.offset;
  (void)step;
  memmove(from ? start : to, from ? from : start, bytes);
  return SYMOPT_OK;
}

symopt_status symopt_borrow(symopt *step, const symopt_entry *entry, void *buffer, size_t offset,
                            uint64_t bytes, symopt_block *block) {
  if (!buffer || ((uintptr_t)buffer + offset) % symopt_item_size(entry->tensor.dtype))
    return symopt_fail(step, SYMOPT_BAD_VALUE, "The memory for '%s' is %s.", entry->tensor.name,
                       buffer ? "at no multiple of the size of an element" : "NULL");
  *block = (symopt_block){buffer, offset, bytes, buffer};
  return SYMOPT_OK;
}

/* Only an input whose elements are not aligned is copied. */
int symopt_goes_with_image(const symopt *step, const symopt_entry *entry, const symopt_feed *feed) {
  (void)step;
  return (uintptr_t)feed->data % symopt_item_size(entry->tensor.dtype) != 0;
}

symopt_status symopt_stage(symopt *step, int input, const symopt_feed *feed, symopt_block *block) {
  const symopt_entry *entry = step->program->inputs + input;
  return symopt_borrow(step, entry, (void *)feed->data, 0, feed->bytes, block);
}

symopt_status symopt_link(symopt *step) {
  const symopt_program *program = step->program;
  for (int launch = 0; launch < program->launch_count; ++launch) {
    const symopt_table *table = program->tables + launch;
    for (int64_t row = 0; row < program->launches[launch].rows; ++row)
      for (int k = 0; k < table->operands; ++k) {
        const symopt_block *block = step->blocks + table->regions[row * table->operands + k];
        const int64_t word = program->launches[launch].tensors_at / 8 + row * table->columns + k;
        ((uint64_t *)step->image)[word] =
            (uintptr_t)block->buffer + block->offset + program->image[word];
      }
  }
  return SYMOPT_OK;
}

symopt_status symopt_start_kernels(symopt *step) {
  const symopt_program *program = step->program;
  symopt_plan plan = {.image = step->tables,
                      .launches = program->launches,
                      .flushes_subnormals = step->flushes_subnormals,
                      .most_threads = INT_MAX};
  uint64_t bytes = step->device->variable_bytes + step->batched_bytes;
  for (int k = 0; k < program->input_count; ++k)
    bytes += step->blocks[program->inputs[k].region].bytes;
  const int threads = bytes <= MOST_BYTES_ALONE ? 1 : step->device->threads;
  symopt_launch_kernels(&plan, 0, program->launch_count, threads);
  return SYMOPT_OK;
}

symopt_status symopt_wait(symopt *step) {
  (void)step;
  return SYMOPT_OK;
}
