/* Reads many arrays through Python's buffer protocol. All that it uses is in the stable ABI of
   Python 3.11, and comes as pointers, so it needs no headers of Python's and links to nothing. */
#include <stddef.h>
#include <stdint.h>

#define PyBUF_ND 0x08 /* which only a C-contiguous array grants */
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
  void *(*PyTuple_GetItem)(void *, ptrdiff_t);
  long long (*PyLong_AsLongLong)(void *);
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

typedef struct {
  int64_t indices, index_bytes, count, rows, keys;
} index_list;

typedef struct {
  int64_t position, dtype, row_bytes, row_rank; /* with no dtype, it takes no sparse rows */
  const int64_t *row_shape;
} rows_layout;

typedef struct {
  const python *py;
  void *indices_name, *values_name;
  int64_t none, sparse_rows, rows_at, ndarray, int32, int64; /* the identities of objects */
  const rows_layout *layouts;
  const int64_t *capacities;
  index_list *lists;
  int64_t *addresses, *starts, *sizes; /* of the values: by position, and then by list */
} rows_job;

/* Whether the field is a contiguous array of either dtype. If so, `view` must be released. */
static int view_field(const rows_job *job, void *rows, void *name, int64_t dtype, int64_t or_dtype,
                      Py_buffer *view) {
  const python *py = job->py;
  void *field = py->PyObject_GetAttr(rows, name), *found = 0;
  if (field && is(py, py->PyObject_Type(field), job->ndarray))
    found = py->PyObject_GetAttr(field, py->dtype_name);
  const int is_plain = ((intptr_t)found == dtype || (intptr_t)found == or_dtype) &&
                       !py->PyObject_GetBuffer(field, view, PyBUF_ND);
  py->Py_DecRef(found);
  py->Py_DecRef(field);
  return is_plain;
}

/* Returns the address of the values, or 0 unless both arrays can be used as they are. */
static int64_t read_arrays(const rows_job *job, void *rows, const rows_layout *layout,
                           index_list *list) {
  Py_buffer indices, values;
  int same = 0;
  if (!view_field(job, rows, job->indices_name, job->int64, job->int32, &indices)) return 0;
  if (view_field(job, rows, job->values_name, layout->dtype, layout->dtype, &values)) {
    same = values.ndim == indices.ndim + layout->row_rank;
    for (int axis = 0; same && axis < values.ndim; ++axis)
      same = values.shape[axis] ==
             (axis < indices.ndim ? indices.shape[axis] : layout->row_shape[axis - indices.ndim]);
    job->py->PyBuffer_Release(&values);
  }
  list->indices = (intptr_t)indices.buf;
  list->index_bytes = indices.itemsize;
  list->count = indices.len / indices.itemsize;
  job->py->PyBuffer_Release(&indices);
  return same ? (intptr_t)values.buf : 0;
}

static int64_t read_rows_at(const python *py, void *rows, index_list *list) {
  list->indices = py->PyLong_AsLongLong(py->PyTuple_GetItem(rows, 0));
  list->index_bytes = 8;
  list->count = py->PyLong_AsLongLong(py->PyTuple_GetItem(rows, 2));
  return py->PyLong_AsLongLong(py->PyTuple_GetItem(rows, 1));
}

/* Reads the objects from number `k` on. Returns the number of the first that it cannot take. */
int symopt_read_rows(const rows_job *job, void *objects, int64_t k) {
  const python *py = job->py;
  for (const int64_t count = py->PyList_Size(objects); k < count; ++k) {
    void *rows = py->PyList_GetItem(objects, k), *type = py->PyObject_Type(rows);
    const rows_layout *layout = job->layouts + k;
    index_list *list = job->lists + k;
    int64_t values = list->count = job->starts[k] = job->sizes[k] = 0;
    if (layout->dtype && (intptr_t)type == job->sparse_rows)
      values = read_arrays(job, rows, layout, list);
    else if (layout->dtype && (intptr_t)type == job->rows_at) values = read_rows_at(py, rows, list);
    py->Py_DecRef(type);
    job->addresses[layout->position] = values;
    if ((!values && (intptr_t)rows != job->none) || list->count > job->capacities[k]) {
      py->PyErr_Clear();
      break;
    }
    job->starts[k] = values;
    job->sizes[k] = list->count * layout->row_bytes;
  }
  return (int)k;
}
