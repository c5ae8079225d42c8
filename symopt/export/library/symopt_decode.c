/* Narrow weights and state as floats. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "symopt_internal.h"

static float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static float from_float16(unsigned code) {
  const int exponent = code >> 10 & 31, fraction = code & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? ldexpf((float)(fraction + 1024), exponent - 25)
                                    : ldexpf((float)fraction, -24);
  return code >> 15 ? -size : size;
}

/* A code counts steps below its block's power of two, in the bits of a float. */
static float from_8bit(const symopt_taper *taper, int code, int scale) {
  const int is_signed = taper->largest < 128, size = is_signed ? code & 127 : code;
  if (size > taper->largest) return INFINITY;
  const int64_t steps = (int64_t)(taper->largest - size) << taper->shift;
  const int64_t far = (steps - taper->knee) * (1 << taper->coarser) + taper->knee;
  const int64_t bits = ((int64_t)scale << 23) - (steps > far ? steps : far);
  const float value = bits < 0 || (is_signed && !size) ? 0 : from_bits((uint32_t)bits);
  return is_signed && code >> 7 ? -value : value;
}

static void decode(const symopt_entry *entry, const void *stored, float *values, size_t count) {
  const uint16_t *halves = stored;
  const unsigned char *codes = stored, *scales = codes + count;
  const symopt_taper *taper = &entry->taper;
  const size_t width = entry->tensor.rank > 1 ? count / (size_t)entry->tensor.shape[0] : count;
  for (size_t k = 0; k < count; ++k) {
    if (entry->tensor.dtype == SYMOPT_BFLOAT16) values[k] = from_bits((uint32_t)halves[k] << 16);
    else if (entry->tensor.dtype == SYMOPT_FLOAT16) values[k] = from_float16(halves[k]);
    else {
      const size_t block = (size_t)taper->block, blocks = (width + block - 1) / block;
      values[k] = from_8bit(taper, codes[k], scales[k / width * blocks + k % width / block]);
    }
  }
}

symopt_status symopt_read_floats(symopt *step, const char *name, float *values, size_t count) {
  const symopt_entry *entry;
  char *state;
  TRY(symopt_find(step, name, &entry, &state));
  const symopt_tensor *tensor = &entry->tensor;
  size_t elements = 1;
  for (int axis = 0; axis < tensor->rank; ++axis) elements *= (size_t)tensor->shape[axis];
  if (tensor->dtype == SYMOPT_FLOAT64 || tensor->dtype >= SYMOPT_BOOL)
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
