/* Where variables live: in arenas, in the caller's buffers, or among the host's values. */
#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE
#endif
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "symopt_internal.h"

#define FILE_PIECE ((size_t)4 << 20)

size_t symopt_item_size(symopt_dtype dtype) {
  static const size_t sizes[] = {4, 8, 2, 2, 1, 1, 4, 8};
  return sizes[dtype];
}

/* Memory for `free`. A stream over small pages is slower, so it asks for huge ones. */
void *symopt_pages(size_t bytes) {
#ifdef MADV_HUGEPAGE
  void *pages;
  if (posix_memalign(&pages, bytes < HUGE_PAGE ? 64 : HUGE_PAGE, bytes)) return NULL;
  if (bytes >= HUGE_PAGE) madvise(pages, bytes, MADV_HUGEPAGE);
  return pages;
#else
  return malloc(bytes);
#endif
}

void symopt_place(symopt *step, int region, symopt_block block) {
  const symopt_block old = step->blocks[region];
  if (old.buffer != block.buffer || old.offset != block.offset || old.bytes != block.bytes ||
      old.host != block.host)
    step->linked = 0;
  step->blocks[region] = block;
}

/* Arenas are made when first needed, so weights that are attached take no memory here. */
symopt_status symopt_ensure_region(symopt *step, int region) {
  const symopt_program *program = step->program;
  const symopt_region home = program->regions[region];
  if (step->blocks[region].buffer || home.arena == NONE) return SYMOPT_OK;
  if (!step->arenas[home.arena]) {
    symopt_buffer buffer = NULL;
    symopt_status status = symopt_allocate(step, program->arenas[home.arena], &buffer);
    for (int k = 0; !status && k < program->fill_count; ++k)
      if (program->fills[k].arena == home.arena)
        status = symopt_set_bytes(step, buffer, program->fills + k);
    if (status) symopt_free(buffer);
    TRY(status);
    step->arenas[home.arena] = buffer;
  }
  symopt_place(step, region, (symopt_block){step->arenas[home.arena], home.offset, 0, NULL});
  return SYMOPT_OK;
}

static uint64_t length_at(symopt_batched length, size_t batch_size) {
  for (; length.power; --length.power) length.factor *= batch_size;
  return length.factor;
}

size_t symopt_bytes(const symopt *step, const symopt_tensor *tensor) {
  symopt_batched bytes = {0, tensor->bytes, 0};
  for (int axis = 0; axis < tensor->rank; ++axis) bytes.power += tensor->batch_powers[axis];
  return length_at(bytes, step->batch_size);
}

symopt_status symopt_resize(symopt *step, size_t batch_size) {
  const symopt_program *program = step->program;
  const symopt_batched *regions = program->batched_regions, *words = program->batched_words;
  if (regions && (!step->batched || batch_size > step->batch_capacity)) {
    const size_t ahead = step->batch_capacity * 3 / 2;
    const size_t capacity = batch_size > ahead ? batch_size : ahead;
    size_t bytes = 0;
    symopt_buffer buffer = NULL;
    for (int k = 0; k < program->batched_region_count; ++k)
      bytes += PADDED(length_at(regions[k], capacity));
    TRY(symopt_allocate(step, bytes, &buffer));
    symopt_free(step->batched);
    step->batched = buffer;
    step->batch_capacity = capacity;
    step->batched_bytes = bytes;
    for (int k = program->batched_region_count - 1; k >= 0; --k) {
      bytes -= PADDED(length_at(regions[k], capacity));
      symopt_place(step, (int)regions[k].where, (symopt_block){buffer, bytes, 0, NULL});
    }
  }
  for (int k = 0; k < program->batched_word_count; ++k)
    ((uint64_t *)step->image)[words[k].where] = length_at(words[k], batch_size);
  VALUE(step, program->batch_size_at)->i64 = (int64_t)(step->batch_size = batch_size);
  step->has_outputs = step->linked = 0;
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

/* Copies `bytes` at `start` within a tensor: to the tensor if `from` is given, or else `to`. */
static symopt_status copy(symopt *step, const symopt_entry *entry, uint64_t start, size_t bytes,
                          const void *from, void *to) {
  if (!bytes) return SYMOPT_OK;
  if (entry->region == NONE) {
    void *value = VALUE(step, entry->value_at);
    memcpy(from ? value : to, from ? from : value, bytes);
    return SYMOPT_OK;
  }
  TRY(symopt_ensure_region(step, entry->region));
  symopt_block block = step->blocks[entry->region];
  block.offset += start;
  TRY(symopt_copy(step, block, from, to, bytes));
  return symopt_wait(step);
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

#define STATE(step, entry) (step)->variable_states[(entry) - (step)->program->variables]

static int compare_name(const void *name, const void *entry) {
  return strcmp(name, ((const symopt_entry *)entry)->tensor.name);
}

static symopt_status find(symopt *step, const char *name, const symopt_entry **entry) {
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
  TRY(find(step, name, &entry));
  TRY(check_size(step, entry, data, bytes));
  if (STATE(step, entry) == VARIABLE_UNSET)
    return symopt_fail(step, SYMOPT_NO_VALUE, "'%s' has no value yet.", name);
  return copy(step, entry, 0, bytes, NULL, data);
}

static void decode(const symopt_entry *entry, const void *stored, float *values, size_t count) {
  const unsigned char *codes = stored, *scales = codes + count;
  const size_t width = entry->tensor.rank > 1 ? count / (size_t)entry->tensor.shape[0] : count;
  const size_t group = entry->group, groups = group ? (width + group - 1) / group : 0;
  for (size_t k = 0; k < count; ++k)
    values[k] = group ? entry->decode(codes[k], scales[k / width * groups + k % width / group])
                      : entry->decode(((const uint16_t *)stored)[k], 0);
}

symopt_status symopt_read_floats(symopt *step, const char *name, float *values, size_t count) {
  const symopt_entry *entry;
  TRY(find(step, name, &entry));
  const symopt_tensor *tensor = &entry->tensor;
  size_t elements = 1;
  for (int axis = 0; axis < tensor->rank; ++axis) elements *= (size_t)tensor->shape[axis];
  if (tensor->dtype != SYMOPT_FLOAT32 && !entry->decode)
    return symopt_fail(step, SYMOPT_BAD_VALUE, "'%s' does not fit floats: use symopt_read.", name);
  if (count != elements || (count && !values))
    return symopt_fail(step, SYMOPT_BAD_VALUE, "'%s' has %zu elements, but was given room for %zu.",
                       name, elements, values ? count : 0);
  if (tensor->dtype == SYMOPT_FLOAT32 || !count)
    return symopt_read(step, name, values, tensor->bytes);
  void *stored = malloc(tensor->bytes);
  if (!stored) return symopt_out_of_memory(step);
  const symopt_status status = symopt_read(step, name, stored, tensor->bytes);
  if (!status) decode(entry, stored, values, count);
  free(stored);
  return status;
}

symopt_status symopt_write(symopt *step, const char *name, const void *data, size_t bytes) {
  const symopt_entry *entry;
  TRY(find(step, name, &entry));
  TRY(check_size(step, entry, data, bytes));
  TRY(copy(step, entry, 0, bytes, data, NULL));
  if (STATE(step, entry) == VARIABLE_UNSET) STATE(step, entry) = VARIABLE_READY;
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
    if (!VALUE(step, input->value_at)->flag)
      return symopt_fail(step, SYMOPT_NO_VALUE, "Output %zu needs '%s', which was skipped.",
                         position, input->tensor.name);
  }
  return copy(step, entry, 0, bytes, NULL, data);
}

symopt_status symopt_attach(symopt *step, const char *name, symopt_buffer buffer, size_t offset) {
  const symopt_entry *entry;
  symopt_block block;
  TRY(find(step, name, &entry));
  if (entry->region == NONE)
    return symopt_fail(step, SYMOPT_BAD_VALUE, "'%s' is kept on the host: use symopt_write.", name);
  TRY(symopt_borrow(step, entry, buffer, offset, entry->tensor.bytes, &block));
  symopt_hold(block.buffer, 1);
  if (STATE(step, entry) == VARIABLE_ATTACHED) symopt_hold(step->blocks[entry->region].buffer, 0);
  STATE(step, entry) = VARIABLE_ATTACHED;
  symopt_place(step, entry->region, block);
  return SYMOPT_OK;
}
