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

symopt_status symopt_check(symopt *step, cl_int code, const char *action) {
  if (code == CL_SUCCESS) return SYMOPT_OK;
  return symopt_fail(step, SYMOPT_DEVICE, "OpenCL could not %s (error %d).", action, (int)code);
}

symopt_status symopt_out_of_memory(symopt *step) {
  return symopt_fail(step, SYMOPT_SYSTEM, "%s", symopt_error(NULL));
}

const char *symopt_error(const symopt *step) {
  return step ? step->error : "The host is out of memory.";
}

static symopt_status adopt_queue(symopt *step, cl_command_queue queue, cl_device_id *device) {
  cl_command_queue_properties properties;
  cl_device_type type;
  if (!queue) return symopt_fail(step, SYMOPT_BAD_VALUE, "The queue is NULL.");
  cl_int code =
      clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
  if (!code) code = clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof *device, device, NULL);
  if (!code)
    code = clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof(cl_context), &step->context, NULL);
  if (!code) code = clGetDeviceInfo(*device, CL_DEVICE_TYPE, sizeof type, &type, NULL);
  if (!code)
    code =
        clGetDeviceInfo(*device, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof(cl_uint), &step->units, NULL);
  TRY(symopt_check(step, code, "describe the queue"));
  if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
    return symopt_fail(step, SYMOPT_BAD_VALUE,
                       "The kernels of a step must run in order: pass an in-order queue.");
  TRY(symopt_check(step, clRetainCommandQueue(queue), "retain the queue"));
  step->queue = queue;
  step->on_cpu = (type & CL_DEVICE_TYPE_CPU) != 0;
  return SYMOPT_OK;
}

static symopt_status report_build(symopt *step, cl_device_id device, cl_int code) {
  size_t size = 0;
  clGetProgramBuildInfo(step->built, device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
  char *log = calloc(size + 1, 1);
  if (!log) return symopt_out_of_memory(step);
  clGetProgramBuildInfo(step->built, device, CL_PROGRAM_BUILD_LOG, size, log, NULL);
  symopt_fail(step, SYMOPT_DEVICE, "OpenCL could not build the kernels (error %d): %s", (int)code,
              log);
  free(log);
  return SYMOPT_DEVICE;
}

static symopt_status build(symopt *step, cl_device_id device) {
  const symopt_program *program = step->program;
  cl_int code;
  if (!program->kernel_count) return SYMOPT_OK;
  step->built = clCreateProgramWithSource(step->context, (cl_uint)program->line_count,
                                          (const char **)program->lines, NULL, &code);
  TRY(symopt_check(step, code, "take the kernels' source"));
  code = clBuildProgram(step->built, 1, &device, program->build_options, NULL, NULL);
  if (code) return report_build(step, device, code);
  for (int k = 0; k < program->kernel_count; ++k) {
    step->kernels[k] = clCreateKernel(step->built, program->kernels[k].name, &code);
    TRY(symopt_check(step, code, "create a kernel"));
  }
  return SYMOPT_OK;
}

#define ALLOCATE(pointer, count) ((pointer) = calloc((size_t)(count) + 1, sizeof *(pointer)))

static symopt_status allocate(symopt *step) {
  const symopt_program *program = step->program;
  if (!(ALLOCATE(step->kernels, program->kernel_count) &&
        ALLOCATE(step->arenas, program->arena_count) &&
        ALLOCATE(step->blocks, program->region_count) &&
        ALLOCATE(step->variable_states, program->variable_count) &&
        ALLOCATE(step->values, program->value_count) &&
        ALLOCATE(step->current, program->value_count) &&
        ALLOCATE(step->results, program->value_count) &&
        ALLOCATE(step->work, 2 * program->widest_batch) &&
        ALLOCATE(step->staging, program->input_count) &&
        ALLOCATE(step->mirror, program->table_bytes)))
    return symopt_out_of_memory(step);
  for (int k = 0; k < program->value_count; ++k) step->values[k] = program->values[k];
  for (int k = 0; k < program->kernel_count; ++k) {
    const symopt_kernel *kernel = program->kernels + k;
    const size_t cells = ((size_t)kernel->rows + 1) * (size_t)kernel->columns;
    memcpy(step->mirror + kernel->tensors_at, kernel->table, cells * sizeof *kernel->table);
  }
  return SYMOPT_OK;
}

symopt_status symopt_create(const symopt_program *program, cl_command_queue queue,
                            const char *initial, symopt **made) {
  cl_device_id device = NULL;
  symopt *step = *made = calloc(1, sizeof *step);
  if (!step) return SYMOPT_SYSTEM;
  step->program = program;
  TRY(allocate(step));
  TRY(adopt_queue(step, queue, &device));
  TRY(symopt_load_initial(step, initial));
  TRY(symopt_resize(step, 0));
  TRY(build(step, device));
  step->created = 1;
  return SYMOPT_OK;
}

static void release(cl_mem buffer) {
  if (buffer) clReleaseMemObject(buffer);
}

void symopt_destroy(symopt *step) {
  if (!step) return;
  const symopt_program *program = step->program;
  if (step->queue) {
    clFinish(step->queue);
    for (int k = 0; k < program->kernel_count; ++k)
      if (step->kernels[k]) clReleaseKernel(step->kernels[k]);
    if (step->built) clReleaseProgram(step->built);
    for (int k = 0; k < program->variable_count; ++k)
      if (step->variable_states[k] == VARIABLE_ATTACHED)
        release(step->blocks[program->variables[k].region].buffer);
    for (int k = 0; k < program->arena_count; ++k) release(step->arenas[k]);
    for (int k = 0; k < program->input_count; ++k) release(step->staging[k].buffer);
    release(step->tables);
    release(step->batched);
    clReleaseCommandQueue(step->queue);
  }
  void *owned[] = {step->kernels, step->arenas,   step->blocks,  step->variable_states,
                   step->values,  step->current,  step->results, step->work,
                   step->staging, step->launches, step->mirror,  step->spare_keys,
                   step};
  for (size_t k = 0; k < sizeof owned / sizeof *owned; ++k) free(owned[k]);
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
  if (hyper->value == NONE)
    return symopt_fail(step, SYMOPT_NO_VALUE, "%s %s.", hyper->name, hyper->fixed);
  *value = step->values[hyper->value].f64;
  return SYMOPT_OK;
}

symopt_status symopt_set(symopt *step, const char *name, double value) {
  const symopt_hyper *hyper;
  TRY(find_hyper(step, name, &hyper));
  if (hyper->value != NONE && step->values[hyper->value].f64 == value) return SYMOPT_OK;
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
  step->values[hyper->value].f64 = value;
  return SYMOPT_OK;
}
