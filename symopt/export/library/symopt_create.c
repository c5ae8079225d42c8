/* Making and destroying a step, its messages, and its hyperparameters. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "symopt_internal.h"

symopt_status symopt_fail(symopt *step, symopt_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(step->error, sizeof step->error, format, arguments);
  va_end(arguments);
  return status;
}

symopt_status symopt_out_of_memory(symopt *step) {
  return symopt_fail(step, SYMOPT_SYSTEM, "%s", symopt_error(NULL));
}

const char *symopt_error(const symopt *step) {
  return step ? step->error : "The host is out of memory.";
}

/* Flushing spares a CPU a tenfold slowdown as moments decay, but a tiny eps would then blow up. */
static void choose_flushing(symopt *step) {
  const symopt_hyper *hypers = step->program->hypers;
  step->flushes_subnormals = step->program->may_flush;
  for (int k = 0; k < step->program->hyper_count; ++k)
    if (hypers[k].value_at != NONE && VALUE(step, hypers[k].value_at)->f64 < hypers[k].flush_floor)
      step->flushes_subnormals = 0;
}

symopt_status symopt_create(const symopt_program *program, symopt_queue queue, const char *initial,
                            symopt **made) {
  symopt *step = *made = calloc(1, sizeof *step);
  if (!step) return SYMOPT_SYSTEM;
  step->program = program;
  if (!(ALLOCATE(step->image, program->image_bytes) &&
        ALLOCATE(step->saved_values, program->image_bytes - program->values_at) &&
        ALLOCATE(step->variable_states, program->variable_count) &&
        ALLOCATE(step->arenas, program->arena_count) &&
        ALLOCATE(step->blocks, program->region_count)))
    return symopt_out_of_memory(step);
  memcpy(step->image, program->image, program->image_bytes);
  if (program->is_host != SYMOPT_HOST)
    return symopt_fail(step, SYMOPT_BAD_VALUE, "This library runs only exports for %s.",
                       SYMOPT_HOST ? "the host" : "OpenCL");
  choose_flushing(step);
  TRY(symopt_open(step, queue));
  TRY(symopt_load_initial(step, initial));
  TRY(symopt_resize(step, 0));
  step->created = 1;
  return SYMOPT_OK;
}

void symopt_destroy(symopt *step) {
  if (!step) return;
  const symopt_program *program = step->program;
  if (step->device) {
    for (int k = 0; k < program->variable_count; ++k)
      if (step->variable_states[k] == VARIABLE_ATTACHED)
        symopt_hold(step->blocks[program->variables[k].region].buffer, 0);
    for (int k = 0; k < program->arena_count; ++k) symopt_free(step->arenas[k]);
    symopt_free(step->tables);
    symopt_free(step->batched);
    symopt_close(step);
  }
  void *owned[] = {step->device, step->image,  step->saved_values, step->variable_states,
                   step->arenas, step->blocks, step};
  for (size_t k = 0; k < sizeof owned / sizeof *owned; ++k) free(owned[k]);
}

static const symopt_tensor *tensor_at(const symopt_entry *entries, int count, size_t position) {
  return position < (size_t)count ? &entries[position].tensor : NULL;
}

const symopt_tensor *symopt_variable(const symopt *step, size_t position) {
  return tensor_at(step->program->variables, step->program->variable_count, position);
}

const symopt_tensor *symopt_input(const symopt *step, size_t position) {
  return tensor_at(step->program->inputs, step->program->input_count, position);
}

const symopt_tensor *symopt_output(const symopt *step, size_t position) {
  return tensor_at(step->program->outputs, step->program->output_count, position);
}

const char *symopt_hyperparameter(const symopt *step, size_t position) {
  const symopt_program *program = step->program;
  return position < (size_t)program->hyper_count ? program->hypers[position].name : NULL;
}

static symopt_status find_hyper(symopt *step, const char *name, const symopt_hyper **found) {
  const symopt_hyper *hypers = step->program->hypers, *other = NULL;
  *found = NULL;
  if (!step->created) return SYMOPT_NO_VALUE;
  for (int k = 0; name && k < step->program->hyper_count; ++k) {
    const char *dot = strchr(hypers[k].name, '.');
    if (!strcmp(hypers[k].name, name)) {
      *found = hypers + k;
      return SYMOPT_OK;
    }
    if (dot && !strcmp(dot + 1, name)) {
      other = *found;
      *found = hypers + k;
    }
  }
  if (other)
    return symopt_fail(step, SYMOPT_BAD_NAME, "'%s' may be '%s' or '%s': give the whole name.",
                       name, other->name, (*found)->name);
  if (*found) return SYMOPT_OK;
  symopt_fail(step, SYMOPT_BAD_NAME,
              "The step has no hyperparameter '%s'; manifest.json lists them.", name ? name : "");
  return SYMOPT_BAD_NAME;
}

symopt_status symopt_get(symopt *step, const char *name, double *value) {
  const symopt_hyper *hyper;
  TRY(find_hyper(step, name, &hyper));
  if (hyper->value_at == NONE)
    return symopt_fail(step, SYMOPT_NO_VALUE, "%s %s.", hyper->name, hyper->fixed);
  *value = VALUE(step, hyper->value_at)->f64;
  return SYMOPT_OK;
}

symopt_status symopt_set(symopt *step, const char *name, double value) {
  const symopt_hyper *hyper;
  TRY(find_hyper(step, name, &hyper));
  if (hyper->value_at != NONE && VALUE(step, hyper->value_at)->f64 == value) return SYMOPT_OK;
  if (hyper->fixed)
    return symopt_fail(step, SYMOPT_BAD_VALUE, "%s %s: export again to change it.", hyper->name,
                       hyper->fixed);
  if (!(hyper->least <= value && value <= hyper->most))
    return symopt_fail(step, SYMOPT_BAD_VALUE, "%s must be in %s, but is %g.", hyper->name,
                       hyper->range, value);
  for (int k = 0; k < hyper->excluded_count; ++k)
    if (hyper->excluded[k] == value)
      return symopt_fail(step, SYMOPT_BAD_VALUE,
                         "%s = %g needs other kernels: export again with it.", hyper->name, value);
  VALUE(step, hyper->value_at)->f64 = value;
  choose_flushing(step);
  return SYMOPT_OK;
}
