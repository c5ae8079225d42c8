/* Reads many arrays through Python's buffer protocol. All that it uses is in the stable ABI of
   Python 3.11, and comes as pointers, so it needs no headers of Python's and links to nothing. */
#include <stddef.h>
#include <stdint.h>

#define PyBUF_STRIDES 0x18

typedef struct {
  void *buf, *obj;
  ptrdiff_t len, itemsize;
  int readonly, ndim;
  char *format;
  ptrdiff_t *shape, *strides, *suboffsets;
  void *internal;
} Py_buffer;

typedef struct {
  ptrdiff_t (*PyList_Size)(void *);
  void *(*PyList_GetItem)(void *, ptrdiff_t);
  void *(*PyObject_Type)(void *);
  void *(*PyObject_GetAttr)(void *, void *);
  int (*PyObject_GetBuffer)(void *, Py_buffer *, int);
  void (*PyBuffer_Release)(Py_buffer *);
  void (*Py_DecRef)(void *);
  void (*PyErr_Clear)(void);
  void *dtype_name;
} python;

typedef struct {
  const python *py;
  int64_t count;
  /* For each object its type and its dtype, which is 0 for one that is not read as an array.
     For an array there follow: whether it is read-only, its rank, and each length and stride. */
  const int64_t *layouts;
  int64_t *addresses;
} job;

/* Takes a new reference, which may be null. */
static int is(const python *py, void *object, int64_t identity) {
  py->Py_DecRef(object);
  return (intptr_t)object == identity;
}

static int has_layout(const Py_buffer *view, const int64_t *layout) {
  if (view->readonly != layout[0] || view->ndim != layout[1]) return 0;
  for (int axis = 0; axis < view->ndim; ++axis) {
    const int64_t length = layout[2 + 2 * axis], stride = layout[3 + 2 * axis];
    if (view->shape[axis] != length) return 0;
    if (length > 1 && view->len && view->strides[axis] != stride) return 0;
  }
  return 1;
}

int symopt_read_addresses(const job *job, void *list) {
  const python *py = job->py;
  const int64_t *layout = job->layouts;
  int same = py->PyList_Size(list) == job->count;
  for (int64_t k = 0; same && k < job->count; ++k) {
    void *object = py->PyList_GetItem(list, k);
    const int64_t type = *layout++, dtype = *layout++;
    same = object && is(py, py->PyObject_Type(object), type);
    if (!same || !dtype) continue;
    Py_buffer view;
    same = is(py, py->PyObject_GetAttr(object, py->dtype_name), dtype) &&
           !py->PyObject_GetBuffer(object, &view, PyBUF_STRIDES);
    if (!same) continue;
    same = has_layout(&view, layout);
    layout += 2 + 2 * layout[1];
    job->addresses[k] = (intptr_t)view.buf;
    py->PyBuffer_Release(&view);
  }
  if (!same) py->PyErr_Clear();
  return same;
}
