/* Where variables live: in arenas, in the caller's buffers, or among the host's values. */
#define _DEFAULT_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "symopt_internal.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define FILE_PIECE ((size_t)4 << 20)

size_t symopt_item_size(symopt_dtype dtype) {
  static const size_t sizes[] = {4, 8, 2, 2, 1, 1, 4, 8};
  return sizes[dtype];
}

size_t symopt_padded(size_t bytes) { return (bytes + 63) / 64 * 64; }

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

#ifdef MADV_HUGEPAGE
static void CL_CALLBACK free_pages(cl_mem buffer, void *pages) {
  (void)buffer;
  free(pages);
}
#endif

/* CPU drivers allocate small pages, over which a stream is slower. */
static cl_mem new_buffer(symopt *step, size_t bytes, cl_int *code) {
#ifdef MADV_HUGEPAGE
  void *pages;
  if (step->on_cpu && bytes >= HUGE_PAGE && !posix_memalign(&pages, HUGE_PAGE, bytes)) {
    madvise(pages, bytes, MADV_HUGEPAGE);
    cl_mem buffer = clCreateBuffer(step->context, CL_MEM_USE_HOST_PTR, bytes, pages, code);
    if (buffer) *code = clSetMemObjectDestructorCallback(buffer, free_pages, pages);
    else free(pages);
    return buffer;
  }
#endif
  return clCreateBuffer(step->context, CL_MEM_READ_WRITE, bytes, NULL, code);
}

symopt_status symopt_zeroed_buffer(symopt *step, size_t bytes, cl_mem *made) {
  const cl_ulong zeros[8] = {0};
  cl_int code;
  bytes = symopt_padded(bytes + 1);
  cl_mem buffer = new_buffer(step, bytes, &code);
  if (!code)
    code = clEnqueueFillBuffer(step->queue, buffer, zeros, sizeof zeros, 0, bytes, 0, NULL, NULL);
  if (!code) code = clFinish(step->queue); /* drivers allocate on first use */
  if (!code) *made = buffer;
  else if (buffer) clReleaseMemObject(buffer);
  return code ? symopt_fail(step, SYMOPT_DEVICE, "OpenCL could not allocate %zu bytes (error %d).",
                            bytes, (int)code)
              : SYMOPT_OK;
}

static symopt_status make_arena(symopt *step, int arena) {
  cl_mem buffer = NULL;
  cl_int code = CL_SUCCESS;
  TRY(symopt_zeroed_buffer(step, step->program->arenas[arena], &buffer));
  for (int k = 0; !code && k < step->program->fill_count; ++k) {
    const symopt_fill *fill = step->program->fills + k;
    if (fill->arena == arena)
      code = clEnqueueFillBuffer(step->queue, buffer, fill->pattern, (size_t)fill->size,
                                 fill->offset, fill->bytes, 0, NULL, NULL);
  }
  if (code) clReleaseMemObject(buffer);
  else step->arenas[arena] = buffer;
  return symopt_check(step, code, "set the initial state");
}

/* Arenas are made when first needed, so weights that are attached take no memory here. */
symopt_status symopt_ensure_region(symopt *step, int region) {
  const symopt_region *home = step->program->regions + region;
  if (step->blocks[region].buffer || home->arena == NONE) return SYMOPT_OK;
  if (!step->arenas[home->arena]) TRY(make_arena(step, home->arena));
  symopt_place(step, region, (symopt_block){step->arenas[home->arena], home->offset, 0, NULL});
  return SYMOPT_OK;
}

void symopt_place(symopt *step, int region, symopt_block block) {
  const symopt_block old = step->blocks[region];
  if (old.buffer != block.buffer || old.offset != block.offset || old.bytes != block.bytes ||
      old.host != block.host)
    step->linked = 0;
  step->blocks[region] = block;
}

/* Copies `bytes` at `start` within a tensor: to the tensor if `from` is given, or else `to`. */
static symopt_status copy(symopt *step, const symopt_entry *entry, uint64_t start, size_t bytes,
                          const void *from, void *to) {
  if (!bytes) return SYMOPT_OK;
  if (entry->region == NONE) {
    if (from) memcpy(step->values + entry->value, from, bytes);
    else memcpy(to, step->values + entry->value, bytes);
    return SYMOPT_OK;
  }
  TRY(symopt_ensure_region(step, entry->region));
  cl_mem buffer = step->blocks[entry->region].buffer;
  const size_t offset = step->blocks[entry->region].offset + start;
  const cl_int code =
      from ? clEnqueueWriteBuffer(step->queue, buffer, CL_TRUE, offset, bytes, from, 0, NULL, NULL)
           : clEnqueueReadBuffer(step->queue, buffer, CL_TRUE, offset, bytes, to, 0, NULL, NULL);
  return symopt_check(step, code, "copy a tensor");
}

static symopt_status read_initial(symopt *step, const char *path, FILE *file, char *piece) {
  const symopt_program *program = step->program;
  const size_t length = strlen(program->fingerprint);
  if (fread(piece, 1, length, file) != length || memcmp(piece, program->fingerprint, length))
    return symopt_fail(step, SYMOPT_BAD_VALUE, "%s is not the initial.bin of this export.", path);
  for (int k = 0; k < program->variable_count; ++k) {
    const symopt_entry *entry = program->variables + k;
    for (uint64_t done = 0; entry->from_file && done < entry->tensor.bytes; done += FILE_PIECE) {
      const uint64_t left = entry->tensor.bytes - done;
      const size_t bytes = left < FILE_PIECE ? left : FILE_PIECE;
      if (fread(piece, 1, bytes, file) != bytes)
        return symopt_fail(step, SYMOPT_SYSTEM, "%s ends within '%s'.", path, entry->tensor.name);
      TRY(copy(step, entry, done, bytes, piece, NULL));
    }
  }
  return SYMOPT_OK;
}

symopt_status symopt_load_initial(symopt *step, const char *path) {
  if (!path) {
    for (int k = 0; k < step->program->variable_count; ++k)
      if (step->program->variables[k].from_file) step->variable_states[k] = VARIABLE_UNSET;
    return SYMOPT_OK;
  }
  FILE *file = fopen(path, "rb");
  if (!file) return symopt_fail(step, SYMOPT_SYSTEM, "Cannot open %s: %s.", path, strerror(errno));
  char *piece = malloc(FILE_PIECE);
  const symopt_status status =
      piece ? read_initial(step, path, file, piece) : symopt_out_of_memory(step);
  free(piece);
  fclose(file);
  return status;
}

static int compare_name(const void *name, const void *entry) {
  return strcmp(name, ((const symopt_entry *)entry)->tensor.name);
}

symopt_status symopt_find(symopt *step, const char *name, const symopt_entry **entry,
                          char **state) {
  const symopt_program *program = step->program;
  if (!step->created) return SYMOPT_NO_VALUE;
  *entry = NULL;
  if (name && program->variable_count)
    *entry = bsearch(name, program->variables, (size_t)program->variable_count, sizeof **entry,
                     compare_name);
  if (!*entry) {
    symopt_fail(step, SYMOPT_BAD_NAME, "The step has no variable '%s'.", name ? name : "");
    return SYMOPT_BAD_NAME;
  }
  *state = step->variable_states + (*entry - program->variables);
  return SYMOPT_OK;
}

static symopt_status check_size(symopt *step, const symopt_entry *entry, const void *data,
                                size_t bytes) {
  const size_t needed = symopt_bytes(step, &entry->tensor);
  if (bytes == needed && (data || !bytes)) return SYMOPT_OK;
  return symopt_fail(step, SYMOPT_BAD_VALUE, "'%s' has %zu bytes, but was given %zu.",
                     entry->tensor.name, needed, data ? bytes : 0);
}

symopt_status symopt_read(symopt *step, const char *name, void *data, size_t bytes) {
  const symopt_entry *entry;
  char *state;
  TRY(symopt_find(step, name, &entry, &state));
  TRY(check_size(step, entry, data, bytes));
  if (*state == VARIABLE_UNSET)
    return symopt_fail(step, SYMOPT_NO_VALUE, "'%s' has no value yet.", name);
  return copy(step, entry, 0, bytes, NULL, data);
}

symopt_status symopt_write(symopt *step, const char *name, const void *data, size_t bytes) {
  const symopt_entry *entry;
  char *state;
  TRY(symopt_find(step, name, &entry, &state));
  TRY(check_size(step, entry, data, bytes));
  TRY(copy(step, entry, 0, bytes, data, NULL));
  if (*state == VARIABLE_UNSET) *state = VARIABLE_READY;
  return SYMOPT_OK;
}

symopt_status symopt_read_output(symopt *step, size_t position, void *data, size_t bytes) {
  const symopt_program *program = step->program;
  if (position >= (size_t)program->output_count)
    return symopt_fail(step, SYMOPT_BAD_NAME,
                       "The step has %d outputs, so none is at position %zu.",
                       program->output_count, position);
  const symopt_entry *entry = program->outputs + position;
  TRY(check_size(step, entry, data, bytes));
  if (!step->has_outputs)
    return symopt_fail(step, SYMOPT_NO_VALUE, "No step has computed the outputs.");
  for (int k = 0; k < entry->need_count; ++k) {
    const symopt_entry *input = program->inputs + entry->needs[k];
    if (!step->values[input->value].flag)
      return symopt_fail(step, SYMOPT_NO_VALUE, "Output %zu needs '%s', which was skipped.",
                         position, input->tensor.name);
  }
  return copy(step, entry, 0, bytes, NULL, data);
}

symopt_status symopt_attach(symopt *step, const char *name, cl_mem buffer, size_t offset) {
  const symopt_entry *entry;
  char *state;
  symopt_block block;
  TRY(symopt_find(step, name, &entry, &state));
  if (entry->region == NONE)
    return symopt_fail(step, SYMOPT_BAD_VALUE, "'%s' is kept on the host: use symopt_write.", name);
  TRY(symopt_borrow(step, entry, buffer, offset, entry->tensor.bytes, &block));
  TRY(symopt_check(step, clRetainMemObject(block.buffer), "retain a buffer"));
  if (*state == VARIABLE_ATTACHED) clReleaseMemObject(step->blocks[entry->region].buffer);
  *state = VARIABLE_ATTACHED;
  symopt_place(step, entry->region, block);
  return SYMOPT_OK;
}
