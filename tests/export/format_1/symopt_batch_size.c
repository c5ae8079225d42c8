/* Lengths that follow the batch size. */
#include <inttypes.h>

#include "symopt_internal.h"

static uint64_t length_at(symopt_length length, size_t batch_size) {
  for (; length.power; --length.power) length.factor *= batch_size;
  return length.factor;
}

size_t symopt_bytes(const symopt *step, const symopt_tensor *tensor) {
  symopt_length bytes = {tensor->bytes, 0};
  for (int axis = 0; axis < tensor->rank; ++axis) bytes.power += tensor->batch_powers[axis];
  return length_at(bytes, step->batch_size);
}

static symopt_status grow(symopt *step, size_t capacity) {
  const symopt_batched *regions = step->program->batched_regions;
  const int count = step->program->batched_region_count;
  size_t bytes = 0, offset = 0;
  cl_mem buffer = NULL;
  for (int k = 0; k < count; ++k) bytes += symopt_padded(length_at(regions[k].length, capacity));
  TRY(symopt_zeroed_buffer(step, bytes, &buffer));
  if (step->batched) clReleaseMemObject(step->batched);
  step->batched = buffer;
  step->batch_capacity = capacity;
  for (int k = 0; k < count; ++k) {
    symopt_place(step, (int)regions[k].where, (symopt_block){buffer, offset, 0, NULL});
    offset += symopt_padded(length_at(regions[k].length, capacity));
  }
  return SYMOPT_OK;
}

symopt_status symopt_resize(symopt *step, size_t batch_size) {
  const symopt_program *program = step->program;
  if (program->batched_region_count && (!step->batched || batch_size > step->batch_capacity)) {
    const size_t ahead = step->batch_capacity + step->batch_capacity / 2;
    TRY(grow(step, batch_size > ahead ? batch_size : ahead));
  }
  for (int k = 0; k < program->batched_entry_count; ++k) {
    const uint64_t length = length_at(program->batched_entries[k].length, batch_size);
    symopt_write_table(step, program->batched_entries[k].where, &length, sizeof length);
  }
  step->values[program->batch_size_value].i64 = (int64_t)batch_size;
  step->batch_size = batch_size;
  step->has_outputs = 0;
  return SYMOPT_OK;
}

symopt_status symopt_set_batch_size(symopt *step, size_t batch_size) {
  const uint64_t largest = step->program->largest_batch_size;
  if (!step->created) return SYMOPT_NO_VALUE;
  if (!largest)
    return symopt_fail(step, SYMOPT_BAD_VALUE, "No length of this step follows a batch size.");
  if (batch_size > largest)
    return symopt_fail(step, SYMOPT_BAD_VALUE, "The batch size is at most %" PRIu64 ", not %zu.",
                       largest, batch_size);
  return batch_size == step->batch_size ? SYMOPT_OK : symopt_resize(step, batch_size);
}
