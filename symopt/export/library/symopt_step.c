/* One step of the launch plan. */
#include <stdlib.h>
#include <string.h>

#include "symopt_internal.h"
#include "symopt_launcher.inc"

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

static symopt_status refuse_overlap(symopt *step) {
  const symopt_program *program = step->program;
  symopt_status status = SYMOPT_OK;
  span *spans;
  if (!ALLOCATE(spans, program->variable_count + program->input_count))
    return symopt_out_of_memory(step);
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

/* The host's arithmetic, before the kernels or `late`. */
static symopt_status run_calculations(symopt *step, int late) {
  symopt_plan plan = {.image = step->image,
                      .calculation_count = step->program->calculation_count,
                      .calculations = step->program->calculations};
  if (!calculate_all(&plan, late)) return SYMOPT_OK;
  return symopt_fail(step, SYMOPT_BAD_VALUE, "%s must be in %s, but is %g.", plan.refusal.label,
                     plan.refusal.range, plan.refusal.value);
}

static symopt_status start(symopt *step, const symopt_feed *feeds) {
  const symopt_program *program = step->program;
  TRY(symopt_place_feeds(step, feeds));
  TRY(run_calculations(step, 0));
  const size_t stale = step->linked ? program->scalars_at : 0;
  if (!step->linked) {
    TRY(refuse_overlap(step));
    TRY(symopt_link(step));
  }
  TRY(symopt_copy(step, (symopt_block){step->tables, stale, 0, NULL}, step->image + stale, NULL,
                  step->used - stale));
  step->linked = 1;
  step->has_outputs = 0;
  TRY(symopt_start_kernels(step));
  if (!program->readback_bytes) return SYMOPT_OK;
  return symopt_copy(step, step->blocks[program->readback_region], NULL,
                     step->image + program->readbacks_at, program->readback_bytes);
}

symopt_status symopt_step(symopt *step, const symopt_feed *feeds, size_t count) {
  const symopt_program *program = step->program;
  if (!step->created) return SYMOPT_NO_VALUE;
  if (count != (size_t)program->input_count || (count && !feeds))
    return symopt_fail(step, SYMOPT_BAD_VALUE, "The step has %d inputs, but was given %zu feeds.",
                       program->input_count, feeds ? count : 0);
  if (!step->prepared) TRY(prepare(step));
  const size_t value_bytes = program->image_bytes - program->values_at;
  memcpy(step->saved_values, step->image + program->values_at, value_bytes);
  symopt_status status = start(step, feeds);
  /* Also after a refusal: a copy from the caller's memory may be under way. */
  const symopt_status finished = symopt_wait(step);
  if (!status) status = finished;
  if (!status && program->readback_bytes) status = run_calculations(step, 1);
  if (status) memcpy(step->image + program->values_at, step->saved_values, value_bytes);
  TRY(status);
  for (int k = 0; k < program->assignment_count; ++k)
    *VALUE(step, program->assignments[k][0]) = *VALUE(step, program->assignments[k][1]);
  step->has_outputs = 1;
  return SYMOPT_OK;
}
