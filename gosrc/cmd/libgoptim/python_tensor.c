//go:build python

/* Metadata comes from torch's stable C shim, which costs a few nanoseconds a query and, unlike DLPack,
 * knows the size of a tensor's storage. Its handle is the address of an at::Tensor, which is one pointer
 * to a TensorImpl. The shim has no way to that pointer in torch 2.10, nor to the negative bit, and asking Python
 * for them would cost a third of a step on small tensors. So torch_private.py finds where they lie. */
#include "python_tensor.h"

#include <stdlib.h>
#include <string.h>

typedef void **handle;
typedef int32_t (*get_int32)(handle, int32_t *);
typedef int32_t (*get_int64)(handle, int64_t *);
typedef int32_t (*get_array)(handle, int64_t **);
typedef int32_t (*get_pointer)(handle, void **);
typedef int32_t (*get_constant)(void);

enum { DTYPES = GOPTIM_INT64 + 1, LINE = 64, IMPL_LINES = 4, STORAGE_LINES = 2 };

/* The words of a TensorImpl that point to its storage, its gradient's owner and its version. They serve only to
 * prefetch, so were one something else, that would only be wasted. */
enum { STORAGE_WORD = 2, AUTOGRAD_WORD = 3, VERSION_WORD = 5 };

static const struct {
    const char *constant;
    int size;
} dtypes[DTYPES] = {
    {"dtype_float32", 4}, {"dtype_float16", 2}, {"dtype_bfloat16", 2}, {"dtype_float64", 8},
    {"dtype_int8", 1},    {"dtype_int16", 2},   {"dtype_int32", 4},    {"dtype_int64", 8},
};

static struct {
    get_int32 dtype, layout, device_type, device_index;
    get_int64 dim, numel, storage_offset, storage_size;
    get_array sizes, strides;
    get_pointer data_ptr;
    int32_t dtypes[DTYPES], strided, cpu, mps, meta;
    PyObject *tensor_type, *parameter_type;
    Py_ssize_t impl_offset;     /* in the Python object */
    Py_ssize_t negative_offset; /* in the TensorImpl */
    Py_ssize_t tracked_offset;  /* likewise */
    unsigned char negative_mask, tracked_mask;
} torch;

static void *find(PyObject *address_of, const char *name) {
    PyObject *address = PyErr_Occurred() ? NULL : PyObject_CallFunction(address_of, "s", name);
    void *function = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    return function;
}

static int32_t constant(PyObject *address_of, const char *name) {
    get_constant get = (get_constant)find(address_of, name);
    return get ? get() : -1;
}

PyObject *bind_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *address_of, *tensor_type, *parameter_type;
    if (!PyArg_ParseTuple(args, "O(OO)(nnbnb)", &address_of, &tensor_type, &parameter_type, &torch.impl_offset,
                          &torch.negative_offset, &torch.negative_mask, &torch.tracked_offset, &torch.tracked_mask))
        return NULL;
    torch.dtype = (get_int32)find(address_of, "get_dtype");
    torch.layout = (get_int32)find(address_of, "get_layout");
    torch.device_type = (get_int32)find(address_of, "get_device_type");
    torch.device_index = (get_int32)find(address_of, "get_device_index");
    torch.dim = (get_int64)find(address_of, "get_dim");
    torch.numel = (get_int64)find(address_of, "get_numel");
    torch.storage_offset = (get_int64)find(address_of, "get_storage_offset");
    torch.storage_size = (get_int64)find(address_of, "get_storage_size");
    torch.sizes = (get_array)find(address_of, "get_sizes");
    torch.strides = (get_array)find(address_of, "get_strides");
    torch.data_ptr = (get_pointer)find(address_of, "get_data_ptr");
    torch.strided = constant(address_of, "layout_strided");
    torch.cpu = constant(address_of, "device_type_cpu");
    torch.mps = constant(address_of, "device_type_mps");
    torch.meta = constant(address_of, "device_type_meta");
    for (int i = 0; i < DTYPES; i++) torch.dtypes[i] = constant(address_of, dtypes[i].constant);
    if (PyErr_Occurred()) return NULL;
    torch.tensor_type = Py_NewRef(tensor_type);
    torch.parameter_type = Py_NewRef(parameter_type);
    return Py_NewRef(Py_None); /* newer headers' Py_RETURN_NONE assumes that None is immortal */
}

/* Points the tensor at room for its sizes and strides, and returns that room. */
static int64_t *reserve(goptim_tensor *tensor, source *from, int64_t rank) {
    int64_t *room = from->small;
    if (rank > INLINE_RANK && !(room = from->allocated = malloc(2 * rank * sizeof *room))) {
        PyErr_NoMemory();
        return NULL;
    }
    tensor->rank = (int32_t)rank;
    tensor->shape = room;
    tensor->strides = room + rank;
    return room;
}

static int read_description(source *from, goptim_tensor *tensor) {
    unsigned long long storage;
    long long bytes, offset;
    PyObject *shape, *strides;
    if (!PyArg_ParseTuple(from->object, "KLLO!O!ii", &storage, &bytes, &offset, &PyTuple_Type, &shape,
                          &PyTuple_Type, &strides, &tensor->dtype, &tensor->device))
        return PYTHON_ERROR;
    tensor->storage = (void *)(uintptr_t)storage;
    tensor->storage_bytes = bytes;
    tensor->offset = offset;
    Py_ssize_t rank = PyTuple_Size(shape);
    int64_t *room = reserve(tensor, from, rank);
    for (Py_ssize_t i = 0; i < 2 * rank && !PyErr_Occurred(); i++) {
        PyObject *item = PyTuple_GetItem(i < rank ? shape : strides, i % rank);
        if (item) room[i] = PyLong_AsLongLong(item);
    }
    return PyErr_Occurred() ? PYTHON_ERROR : GOPTIM_OK;
}

static int dtype_anywhere(void *impl) {
    int32_t layout, dtype;
    if (((unsigned char *)impl)[torch.negative_offset] & torch.negative_mask || torch.layout(&impl, &layout) ||
        layout != torch.strided || torch.dtype(&impl, &dtype))
        return NOT_PLAIN;
    for (int code = 0; code < DTYPES; code++)
        if (torch.dtypes[code] == dtype) return code;
    return NOT_PLAIN;
}

static int dtype_of(void *impl) {
    int32_t device;
    return torch.device_type(&impl, &device) || device != torch.cpu ? NOT_PLAIN : dtype_anywhere(impl);
}

static void *impl_of(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != torch.tensor_type && type != torch.parameter_type) return NULL;
    return *(void **)((char *)object + torch.impl_offset);
}

int plain_dtype(PyObject *object) {
    void *impl = impl_of(object);
    return impl ? dtype_of(impl) : NOT_PLAIN;
}

int outline_of(PyObject *object, outline *tensor) {
    void *impl = impl_of(object);
    int64_t bytes, offset;
    tensor->dtype = impl ? dtype_anywhere(impl) : NOT_PLAIN;
    if (tensor->dtype == NOT_PLAIN || torch.device_type(&impl, &tensor->device_type) ||
        torch.device_index(&impl, &tensor->device_index) || torch.dim(&impl, &tensor->rank) ||
        torch.sizes(&impl, &tensor->sizes) || torch.strides(&impl, &tensor->strides) ||
        torch.numel(&impl, &tensor->count) || torch.storage_size(&impl, &bytes) || torch.storage_offset(&impl, &offset))
        return 0;
    int32_t type = tensor->device_type;
    tensor->place = type == torch.cpu ? ON_CPU : type == torch.mps ? ON_METAL : type == torch.meta ? ON_META : AWAY;
    tensor->room = bytes / dtypes[tensor->dtype].size - offset;
    return 1;
}

static void prefetch_objects(PyObject **objects, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        __builtin_prefetch(objects[i]);
        __builtin_prefetch((char *)objects[i] + torch.impl_offset);
    }
    __asm__ volatile(""); /* or GCC takes the function for pure, and drops the calls to it in this file */
}

void prefetch_kinds(PyObject **objects, Py_ssize_t count) {
    prefetch_objects(objects, count);
    for (Py_ssize_t i = 0; i < count; i++) {
        char *impl = impl_of(objects[i]);
        if (impl) __builtin_prefetch(impl + torch.negative_offset); /* the dtype and the device lie beside it */
    }
}

void prefetch_storages(PyObject **objects, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        char **words = impl_of(objects[i]);
        for (int line = 0; words && line < STORAGE_LINES; line++) __builtin_prefetch(words[STORAGE_WORD] + line * LINE);
    }
}

void prefetch_bookkeeping(PyObject **objects, Py_ssize_t count) {
    prefetch_objects(objects, count);
    for (Py_ssize_t i = 0; i < count; i++) {
        char *impl = impl_of(objects[i]);
        for (int line = 0; impl && line < IMPL_LINES; line++) __builtin_prefetch(impl + line * LINE);
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        char **words = impl_of(objects[i]);
        if (!words) continue;
        __builtin_prefetch(words[AUTOGRAD_WORD]);
        __builtin_prefetch(words[AUTOGRAD_WORD] + LINE);
        __builtin_prefetch(words[VERSION_WORD]);
    }
}

int plain_is_inference(PyObject *plain) {
    return !(((unsigned char *)impl_of(plain))[torch.tracked_offset] & torch.tracked_mask);
}

int64_t plain_count(PyObject *plain) {
    void *impl = impl_of(plain);
    int64_t count;
    return torch.numel(&impl, &count) ? -1 : count;
}

int64_t plain_rank(PyObject *plain) {
    void *impl = impl_of(plain);
    int64_t rank;
    return torch.dim(&impl, &rank) ? -1 : rank;
}

int plain_has_values(PyObject *plain) {
    void *impl = impl_of(plain), *data;
    int32_t device;
    if (torch.data_ptr(&impl, &data)) return 0;
    return data || plain_count(plain) == 0 || (!torch.device_type(&impl, &device) && device == torch.meta);
}

/* Copies out the one element of a plain tensor on the CPU, if it has one and its storage holds it. */
static int read_number(PyObject *plain, void *number, int64_t size) {
    void *impl = impl_of(plain), *data;
    int64_t bytes, offset;
    if (plain_count(plain) != 1 || torch.data_ptr(&impl, &data) || torch.storage_size(&impl, &bytes) ||
        torch.storage_offset(&impl, &offset) || !data || offset >= bytes / size)
        return 0;
    memcpy(number, data, size);
    return 1;
}

int plain_equals(PyObject *plain, int64_t value) {
    int64_t number;
    return plain_dtype(plain) == GOPTIM_INT64 && read_number(plain, &number, sizeof number) && number == value;
}

static int read_torch(source *from, goptim_tensor *tensor, int with_metal) {
    void *impl = from->impl;
    int32_t device;
    if (torch.device_type(&impl, &device) || !(device == torch.cpu || (with_metal && device == torch.mps)) ||
        (tensor->dtype = dtype_anywhere(impl)) == NOT_PLAIN)
        return NEEDS_PYTHON;

    int64_t rank, *sizes, *strides;
    void *data;
    if (torch.dim(&impl, &rank) || torch.sizes(&impl, &sizes) || torch.strides(&impl, &strides) ||
        torch.data_ptr(&impl, &data) || torch.storage_offset(&impl, &tensor->offset) ||
        torch.storage_size(&impl, &tensor->storage_bytes))
        return NEEDS_PYTHON;
    int64_t *room = reserve(tensor, from, rank);
    if (!room) return PYTHON_ERROR;
    for (int64_t i = 0; i < rank; i++) {
        room[i] = sizes[i];
        room[rank + i] = strides[i];
    }
    /* On mps, `data` is the id<MTLBuffer> plus the offset, so the same subtraction gives the buffer. */
    tensor->storage = data ? (void *)((uintptr_t)data - tensor->offset * dtypes[tensor->dtype].size) : NULL;
    tensor->device = device == torch.cpu ? GOPTIM_CPU : GOPTIM_METAL;
    return GOPTIM_OK;
}

static int locate(source *from) {
    from->impl = impl_of(from->object);
    return from->impl || PyTuple_CheckExact(from->object) ? GOPTIM_OK : NEEDS_PYTHON;
}

/* After a forward and a backward pass, none of this is in the cache: the Python object, its TensorImpl, or
 * its StorageImpl. Each is requested some tensors before it is read. */
static int read_each(source *sources, goptim_tensor *tensors, Py_ssize_t count, int64_t *index, int with_metal) {
    enum { STORAGE_AHEAD = 4, IMPL_AHEAD = 8, OBJECT_AHEAD = 16 };
    for (Py_ssize_t i = -OBJECT_AHEAD; i < count; i++) {
        int status = GOPTIM_OK;
        Py_ssize_t at = i + OBJECT_AHEAD;
        if (at < count) __builtin_prefetch((char *)sources[at].object + torch.impl_offset);
        if ((at = i + STORAGE_AHEAD) >= 0 && at < count && sources[at].impl) {
            char *storage = ((char **)sources[at].impl)[STORAGE_WORD];
            for (int line = 0; line < STORAGE_LINES; line++) __builtin_prefetch(storage + line * LINE);
        }
        if ((at = i + IMPL_AHEAD) >= 0 && at < count && (status = locate(&sources[at])) == GOPTIM_OK)
            for (int line = 0; line < IMPL_LINES; line++) __builtin_prefetch((char *)sources[at].impl + line * LINE);
        if (status == GOPTIM_OK && (at = i) >= 0)
            status = sources[i].impl ? read_torch(&sources[i], &tensors[i], with_metal) : read_description(&sources[i], &tensors[i]);
        if (status != GOPTIM_OK) {
            *index = sources[at].index;
            return status;
        }
    }
    return GOPTIM_OK;
}

int read_tensors(source *sources, goptim_tensor *tensors, Py_ssize_t count, int64_t *index) {
    return read_each(sources, tensors, count, index, 0);
}

int read_tensors_with_metal(source *sources, goptim_tensor *tensors, Py_ssize_t count, int64_t *index) {
    return read_each(sources, tensors, count, index, 1);
}
