/* Reads many tensors through DLPack's C exchange API. All that it uses of Python is in the stable
   ABI and comes as pointers, so it needs no headers of Python's or torch's, and links to nothing. */
#include <stddef.h>
#include <stdint.h>

/* As DLPack 1 lays them out. */
typedef struct {
  char *data;
  int32_t device_type, device_id, ndim;
  uint32_t dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct {
  uint32_t major, minor;
  void *previous, *allocator, *managed_from_object, *managed_to_object;
  int (*dltensor_from_object)(void *, DLTensor *);
} DLPackExchangeAPI;

typedef struct {
  ptrdiff_t (*PyList_Size)(void *);
  void *(*PyList_GetItem)(void *, ptrdiff_t);
  void (*PyErr_Clear)(void);
  const DLPackExchangeAPI *api;
  void *none;
  int64_t somewhere; /* the address of an empty tensor */
  int64_t count;
  int64_t *layouts; /* of each tensor: its device, dtype and rank, and each length and stride */
  int64_t *addresses;
  int64_t is_recorded;
} job;

/* Returns whether the tensors have the layouts that the first call recorded. */
int symopt_read_layouts(job *job, void *list) {
  if (job->api->major != 1 || !job->api->dltensor_from_object) return 0;
  if (job->PyList_Size(list) != job->count) return 0;
  int64_t *known = job->layouts;
#define EXPECT(value)                      \
  if (!job->is_recorded) *known = (value); \
  if (*known++ != (value)) return 0
  for (int64_t k = 0; k < job->count; k++) {
    void *object = job->PyList_GetItem(list, k);
    DLTensor tensor;
    EXPECT(object == job->none);
    if (object == job->none) continue;
    if (job->api->dltensor_from_object(object, &tensor)) {
      job->PyErr_Clear();
      return 0;
    }
    EXPECT((int64_t)tensor.device_type << 32 | tensor.device_id);
    EXPECT((int64_t)tensor.dtype << 16 | tensor.ndim);
    int is_empty = 0;
    for (int axis = 0; axis < tensor.ndim; axis++) {
      EXPECT(tensor.shape[axis]);
      EXPECT(tensor.strides[axis]);
      is_empty |= !tensor.shape[axis];
    }
    if (!is_empty && !tensor.data) return 0;
    job->addresses[k] = is_empty ? job->somewhere : (int64_t)(tensor.data + tensor.byte_offset);
  }
  return job->is_recorded = 1;
}
