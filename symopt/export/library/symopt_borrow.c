/* The caller's memory: whether a kernel may use it, and whether it overlaps what is written. */
#include <inttypes.h>
#include <stdlib.h>

#include "symopt_internal.h"

#define DESCRIBE(buffer, what, into) clGetMemObjectInfo(buffer, what, sizeof(into), &(into), NULL)

symopt_status symopt_borrow(symopt *step, const symopt_entry *entry, cl_mem buffer, size_t offset,
                            uint64_t bytes, symopt_block *block) {
  const char *name = entry->tensor.name, *fault = NULL;
  cl_context context = NULL;
  cl_mem parent = NULL;
  cl_mem_flags flags = 0;
  size_t size = 0, origin = 0;
  void *host = NULL;
  if (!buffer || DESCRIBE(buffer, CL_MEM_CONTEXT, context) || DESCRIBE(buffer, CL_MEM_SIZE, size) ||
      DESCRIBE(buffer, CL_MEM_FLAGS, flags) || DESCRIBE(buffer, CL_MEM_OFFSET, origin) ||
      DESCRIBE(buffer, CL_MEM_ASSOCIATED_MEMOBJECT, parent) ||
      DESCRIBE(parent ? parent : buffer, CL_MEM_HOST_PTR, host))
    fault = "is no buffer";
  else if (context != step->context) fault = "belongs to another context than the queue";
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

/* Some of the caller's memory: host addresses are space 0, and each other buffer is its own. */
typedef struct {
  uint64_t space, start, end;
  const symopt_entry *entry;
} span;

static int compare_spans(const void *one, const void *other) {
  const span *a = one, *b = other;
  if (a->space != b->space) return a->space < b->space ? -1 : 1;
  return (a->start > b->start) - (a->start < b->start);
}

static size_t add_spans(const symopt *step, const symopt_entry *entries, int count, span *spans) {
  size_t added = 0;
  for (int k = 0; k < count; ++k) {
    if (entries[k].region == NONE || !step->blocks[entries[k].region].bytes) continue;
    const symopt_block block = step->blocks[entries[k].region];
    const uint64_t start = (uintptr_t)block.host + block.offset;
    spans[added++] =
        (span){block.host ? 0 : (uintptr_t)block.buffer, start, start + block.bytes, entries + k};
  }
  return added;
}

symopt_status symopt_refuse_overlap(symopt *step) {
  const symopt_program *program = step->program;
  symopt_status status = SYMOPT_OK;
  span *spans =
      malloc(((size_t)program->variable_count + program->input_count + 1) * sizeof *spans);
  if (!spans) return symopt_out_of_memory(step);
  size_t count = add_spans(step, program->variables, program->variable_count, spans);
  if (count) count += add_spans(step, program->inputs, program->input_count, spans + count);
  qsort(spans, count, sizeof *spans, compare_spans);
  /* Until the first fault, only spans that are read can overlap, so the farthest end decides. */
  for (size_t k = 1, farthest = 0; k < count && !status; ++k) {
    const span *a = spans + farthest, *b = spans + k;
    if (a->space == b->space && b->start < a->end && (a->entry->written || b->entry->written))
      status = symopt_fail(step, SYMOPT_BAD_VALUE,
                           "'%s' shares memory with '%s', which the step writes.",
                           (a->entry->written ? b : a)->entry->tensor.name,
                           (a->entry->written ? a : b)->entry->tensor.name);
    if (a->space != b->space || b->end > a->end) farthest = k;
  }
  free(spans);
  return status;
}
