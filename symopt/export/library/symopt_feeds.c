/* Checking a step's inputs, and putting them where the kernels can read them. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "symopt_internal.h"
#include "symopt_launcher.inc"

enum { UNMADE, FROM_HOST, FROM_BUFFER, SKIPPED };

symopt_feed symopt_from_host(const void *data, size_t bytes) {
  return (symopt_feed){.source = FROM_HOST, .data = data, .bytes = bytes};
}

symopt_feed symopt_from_buffer(symopt_buffer buffer, size_t offset, size_t bytes) {
  if (SYMOPT_HOST) return symopt_from_host(buffer ? (char *)buffer + offset : NULL, bytes);
  return (symopt_feed){.source = FROM_BUFFER, .buffer = buffer, .offset = offset, .bytes = bytes};
}

symopt_feed symopt_sparse_rows(const int64_t *indices, size_t rows, symopt_feed values) {
  values.sparse = 1;
  values.indices = indices;
  values.rows = rows;
  return values;
}

symopt_feed symopt_skip(void) { return (symopt_feed){.source = SKIPPED}; }

typedef struct {
  const int64_t *at;
  size_t count;
} index_list;

/* Those of sparse rows, or the values of an integer input. */
static index_list indices_of(const symopt_entry *entry, const symopt_feed *feed) {
  if (feed->source == SKIPPED || !entry->unit) return (index_list){NULL, 0};
  if (entry->tensor.sparse) return (index_list){feed->indices, feed->rows};
  return (index_list){feed->data, feed->bytes / sizeof(int64_t)};
}

static symopt_status check_indices(symopt *step, const symopt_entry *entry, index_list indices) {
  const char *name = entry->tensor.name;
  if (indices.count && !indices.at)
    return symopt_fail(step, SYMOPT_BAD_VALUE, "The indices for '%s' are NULL.", name);
  if (bit_length(indices.count) + bit_length((uint64_t)entry->limit) > 63)
    return symopt_fail(step, SYMOPT_BAD_VALUE, "%zu indices are too many for '%s'.", indices.count,
                       name);
  for (size_t k = 0; k < indices.count; ++k)
    if ((uint64_t)indices.at[k] >= (uint64_t)entry->limit)
      return symopt_fail(step, SYMOPT_BAD_VALUE,
                         "Index %" PRId64 " at position %zu of '%s' is outside the %" PRId64 " %s.",
                         indices.at[k], k, name, entry->limit, entry->unit);
  return SYMOPT_OK;
}

static symopt_status check_feed(symopt *step, const symopt_entry *entry, const symopt_feed *feed) {
  const symopt_tensor *tensor = &entry->tensor;
  const char *fault = NULL;
  if (feed->source == SKIPPED) return SYMOPT_OK;
  if (feed->source != FROM_HOST && feed->source != FROM_BUFFER)
    fault = "was not fed: use symopt_skip to skip it";
  else if (tensor->sparse && !feed->sparse) fault = "is sparse: use symopt_sparse_rows";
  else if (feed->sparse && !tensor->sparse) fault = "is dense, but was given sparse rows";
  else if (feed->source == FROM_HOST && feed->bytes && !feed->data) fault = "was given NULL";
  else if (feed->source == FROM_BUFFER && tensor->dtype == SYMOPT_INT64)
    fault = "holds indices, which must come from the host";
  if (fault) return symopt_fail(step, SYMOPT_BAD_VALUE, "The input '%s' %s.", tensor->name, fault);
  const size_t bytes = symopt_bytes(step, tensor) * (tensor->sparse ? feed->rows : 1);
  if (feed->bytes != bytes)
    return symopt_fail(
        step, SYMOPT_BAD_VALUE, "'%s' needs %zu bytes%s, but was given %zu.", tensor->name, bytes,
        step->program->largest_batch_size ? " after symopt_set_batch_size" : "", feed->bytes);
  return check_indices(step, entry, indices_of(entry, feed));
}

static symopt_status make_room(symopt *step, size_t bytes) {
  if (bytes <= step->capacity) return SYMOPT_OK;
  const size_t capacity = bytes + bytes / 2, kept = step->program->image_bytes;
  symopt_buffer buffer = NULL;
  char *image = realloc(step->image, capacity);
  if (!image) return symopt_out_of_memory(step);
  step->image = image;
  memset(image + kept, 0, capacity - kept);
  TRY(symopt_allocate(step, capacity, &buffer));
  symopt_free(step->tables);
  step->tables = buffer;
  step->capacity = capacity;
  step->linked = 0;
  return SYMOPT_OK;
}

/* Gives `region` the next bytes after the image. */
static void *append(symopt *step, int region, size_t bytes) {
  const size_t start = step->used;
  symopt_place(step, region, (symopt_block){step->tables, start, 0, NULL});
  step->used += PADDED(bytes);
  return step->image + start;
}

static symopt_status place_feed(symopt *step, int position, const symopt_feed *feed) {
  const symopt_entry *entry = step->program->inputs + position;
  symopt_block block = {step->tables, 0, 0, NULL}; /* for an input of which nothing is read */
  VALUE(step, entry->value_at)->i64 = feed->source != SKIPPED;
  if (entry->keys != NONE) {
    const index_list indices = indices_of(entry, feed);
    uint64_t *keys = append(step, entry->keys, (KEYS_HEADER + indices.count) * sizeof *keys);
    const symopt_index_list list = {indices.at, 8, (int64_t)indices.count, entry->limit, keys};
    symopt_plan plan = {.index_list_count = 1, .index_lists = &list};
    symopt_sort_indices(&plan, 1); /* which finds no fault, since `check_feed` found none */
  }
  if (feed->source == FROM_BUFFER && feed->bytes) {
    TRY(symopt_borrow(step, entry, feed->buffer, feed->offset, feed->bytes, &block));
  } else if (feed->source == FROM_HOST && feed->bytes) {
    if (symopt_goes_with_image(step, entry, feed)) {
      memcpy(append(step, entry->region, feed->bytes), feed->data, feed->bytes);
      return SYMOPT_OK;
    }
    TRY(symopt_stage(step, position, feed, &block));
  }
  symopt_place(step, entry->region, block);
  return SYMOPT_OK;
}

symopt_status symopt_place_feeds(symopt *step, const symopt_feed *feeds) {
  const symopt_program *program = step->program;
  size_t bytes = PADDED(program->image_bytes), most_keys = 0;
  for (int k = 0; k < program->input_count; ++k) {
    const symopt_entry *entry = program->inputs + k;
    TRY(check_feed(step, entry, feeds + k));
    if (feeds[k].source == FROM_HOST && symopt_goes_with_image(step, entry, feeds + k))
      bytes += PADDED(feeds[k].bytes);
    if (entry->keys != NONE) {
      const size_t keys = (KEYS_HEADER + indices_of(entry, feeds + k).count) * sizeof(uint64_t);
      bytes += PADDED(keys);
      most_keys = keys > most_keys ? keys : most_keys;
    }
  }
  TRY(make_room(step, bytes + most_keys)); /* the sort needs as much again */
  step->used = PADDED(program->image_bytes);
  for (int k = 0; k < program->input_count; ++k) TRY(place_feed(step, k, feeds + k));
  return SYMOPT_OK;
}
