/* One step: the host's arithmetic, the tables' addresses, and the launches. */
#include <stdlib.h>
#include <string.h>

#include "symopt_internal.h"

#define FIRST_BUFFER_ARGUMENT 5

void symopt_write_table(symopt *step, size_t at, const void *data, size_t bytes) {
  if (!memcmp(step->mirror + at, data, bytes)) return;
  memcpy(step->mirror + at, data, bytes);
  if (at < step->changed_from) step->changed_from = at;
}

static symopt_status prepare(symopt *step) {
  const symopt_program *program = step->program;
  for (int k = 0; k < program->variable_count; ++k)
    if (step->variable_states[k] == VARIABLE_UNSET)
      return symopt_fail(
          step, SYMOPT_NO_VALUE,
          "'%s' has no value: write or attach it, or create the step with initial.bin.",
          program->variables[k].tensor.name);
  for (int k = 0; k < program->region_count; ++k) TRY(symopt_ensure_region(step, k));
  step->prepared = 1;
  return SYMOPT_OK;
}

/* Most members have the hyperparameters and the count of the one before, and so its results. */
static symopt_status run_batch(symopt *step, const symopt_batch *batch) {
  const int width = step->program->widest_batch;
  symopt_value *in = step->work, *out = step->work + width;
  for (int member = 0; member < batch->members; ++member) {
    int same = member > 0;
    for (int k = 0; k < batch->inputs; ++k) {
      const symopt_value value = step->current[batch->leaves[member * batch->inputs + k]];
      same = same && in[k].i64 == value.i64;
      in[k] = value;
    }
    symopt_refusal refusal;
    if (!same && batch->compute(in, out, &refusal))
      return symopt_fail(step, SYMOPT_BAD_VALUE, "%s must be in %s, but is %g.", refusal.label,
                         refusal.range, refusal.value);
    for (int k = 0; k < batch->results; ++k) {
      const size_t at = batch->member_at[member] + (size_t)batch->fields[k][0];
      const size_t bytes = (size_t)batch->fields[k][1];
      if (batch->to_tables) symopt_write_table(step, at, out + k, bytes);
      else memcpy((char *)step->results + at, out + k, bytes);
    }
  }
  return SYMOPT_OK;
}

static symopt_status run_batches(symopt *step, int late) {
  for (int k = 0; k < step->program->batch_count; ++k)
    if (step->program->batches[k].late == late) TRY(run_batch(step, step->program->batches + k));
  return SYMOPT_OK;
}

static symopt_launch *add_launch(symopt *step, int kernel, int first) {
  if (step->launch_count == step->launch_capacity) {
    const size_t capacity = 2 * step->launch_capacity + 4;
    symopt_launch *launches = realloc(step->launches, capacity * sizeof *launches);
    if (!launches) return NULL;
    step->launches = launches;
    step->launch_capacity = capacity;
  }
  symopt_launch *launch = step->launches + step->launch_count++;
  launch->kernel = kernel;
  launch->first = launch->last = first;
  launch->slots[0] = step->tables;
  launch->used = 1;
  return launch;
}

/* Writes the next row of the launch's table, unless the row needs too many other buffers. */
static int add_row(symopt *step, symopt_launch *launch) {
  const symopt_kernel *kernel = step->program->kernels + launch->kernel;
  const size_t row = (size_t)launch->last;
  int used = launch->used;
  for (int column = 0; column < kernel->operands; ++column) {
    const symopt_block *block = step->blocks + kernel->regions[row * kernel->operands + column];
    const size_t cell = row * kernel->columns + column;
    int slot = used - 1;
    while (slot >= 0 && launch->slots[slot] != block->buffer) --slot;
    if (slot < 0) {
      if (used == step->program->slots) return 0;
      launch->slots[slot = used++] = block->buffer;
    }
    const uint64_t entry = ((uint64_t)slot << step->program->slot_shift) + block->offset +
                           (uint64_t)kernel->table[cell];
    symopt_write_table(step, kernel->tensors_at + cell * sizeof entry, &entry, sizeof entry);
  }
  launch->used = used;
  ++launch->last;
  return 1;
}

static symopt_status link_tables(symopt *step) {
  TRY(symopt_refuse_overlap(step));
  step->launch_count = 0;
  for (int k = 0; k < step->program->kernel_count; ++k) {
    const symopt_kernel *kernel = step->program->kernels + k;
    for (int row = 0; row < kernel->rows;) {
      symopt_launch *launch = add_launch(step, k, row);
      if (!launch) return symopt_out_of_memory(step);
      while (launch->last < kernel->rows && add_row(step, launch)) continue;
      if (launch->last == row)
        return symopt_fail(
            step, SYMOPT_BAD_VALUE,
            "One tensor's work in %s needs more than the %d buffers that a kernel takes.",
            kernel->name, step->program->slots);
      row = launch->last;
    }
  }
  step->linked = 1;
  return SYMOPT_OK;
}

static cl_int enqueue(symopt *step, const symopt_launch *launch) {
  const symopt_program *program = step->program;
  const symopt_kernel *kernel = program->kernels + launch->kernel;
  cl_kernel built = step->kernels[launch->kernel];
  const cl_ulong tables[] = {kernel->tensors_at, kernel->scalars_at, kernel->tickets_at};
  const cl_int rows[] = {launch->first, launch->last};
  cl_int code = CL_SUCCESS;
  for (cl_uint k = 0; !code && k < 3; ++k)
    code = clSetKernelArg(built, k, sizeof *tables, tables + k);
  for (cl_uint k = 0; !code && k < 2; ++k)
    code = clSetKernelArg(built, 3 + k, sizeof *rows, rows + k);
  for (int k = 0; !code && k < program->slots; ++k)
    code = clSetKernelArg(built, (cl_uint)(FIRST_BUFFER_ARGUMENT + k), sizeof(cl_mem),
                          k < launch->used ? launch->slots + k : NULL);
  if (code) return code;
  const int64_t *first_chunks = kernel->table + kernel->operands;
  const size_t chunks = (size_t)(first_chunks[(size_t)launch->last * kernel->columns] -
                                 first_chunks[(size_t)launch->first * kernel->columns]);
  const size_t most = (size_t)program->groups_per_unit * step->units;
  const size_t local = program->group_size ? (size_t)program->group_size : 1;
  const size_t global = (chunks < most ? chunks : most) * local;
  return clEnqueueNDRangeKernel(step->queue, built, 1, NULL, &global, &local, 0, NULL, NULL);
}

static symopt_status start(symopt *step, const symopt_feed *feeds) {
  const symopt_program *program = step->program;
  cl_int code = CL_SUCCESS;
  TRY(symopt_place_feeds(step, feeds));
  if (!step->linked) TRY(link_tables(step));
  memcpy(step->results, step->current, (size_t)program->value_count * sizeof *step->current);
  TRY(run_batches(step, 0));
  if (step->changed_from < step->used)
    code = clEnqueueWriteBuffer(step->queue, step->tables, CL_FALSE, step->changed_from,
                                step->used - step->changed_from, step->mirror + step->changed_from,
                                0, NULL, NULL);
  TRY(symopt_check(step, code, "take the tables"));
  step->changed_from = program->table_bytes;
  step->has_outputs = 0;
  for (size_t k = 0; k < step->launch_count; ++k)
    TRY(symopt_check(step, enqueue(step, step->launches + k), "launch a kernel"));
  if (program->readback_count) {
    const symopt_block *block = step->blocks + program->readback_region;
    code = clEnqueueReadBuffer(step->queue, block->buffer, CL_FALSE, block->offset,
                               (size_t)program->readback_count * sizeof *step->current,
                               step->current + program->readback_value, 0, NULL, NULL);
  }
  return symopt_check(step, code, "return the step's scalars");
}

symopt_status symopt_step(symopt *step, const symopt_feed *feeds, size_t count) {
  const symopt_program *program = step->program;
  if (!step->created) return SYMOPT_NO_VALUE;
  if (count != (size_t)program->input_count || (count && !feeds))
    return symopt_fail(step, SYMOPT_BAD_VALUE, "The step has %d inputs, but was given %zu feeds.",
                       program->input_count, feeds ? count : 0);
  if (!step->prepared) TRY(prepare(step));
  const size_t value_bytes = (size_t)program->value_count * sizeof *step->values;
  memcpy(step->current, step->values, value_bytes);
  const symopt_status started = start(step, feeds);
  /* Also after a refusal: a copy from the caller's memory may be under way. */
  const cl_int finished = clFinish(step->queue);
  symopt_release_feeds(step);
  TRY(started);
  TRY(symopt_check(step, finished, "finish the step"));
  TRY(run_batches(step, 1));
  memcpy(step->values, step->results, value_bytes);
  step->has_outputs = 1;
  return SYMOPT_OK;
}
