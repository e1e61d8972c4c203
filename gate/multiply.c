/* Multiplies 16-bit matrices in float32. Each of torch's threads takes a tile of the result at a time, widens the
 * operands in panels that stay in its own cache, and rounds the tile once. The arithmetic is all torch's. */
#include "module.h"

#include <string.h>

enum { ITEM, ROW, COLUMN, DEPTH, AXES };
enum { RANK = 3, NARROW_BYTES = 2 };

static const int RESULT_AXES[RANK] = {ITEM, ROW, COLUMN};
static const int LEFT_AXES[RANK] = {ITEM, ROW, DEPTH};
static const int RIGHT_AXES[RANK] = {ITEM, DEPTH, COLUMN};

typedef struct matrices {
    char *data;
    int64_t strides[RANK];
} matrices;

typedef struct product {
    int dtype, has_avx2;
    int64_t sizes[AXES], tile[AXES];
    int is_summed; /* over the items, into one matrix */
    matrices out, addend, left, right;
    double beta, alpha;
    float *scratch; /* three panels for each worker */
    int64_t panel_floats;
    int64_t next_tile;
    bool has_failed;
} product;

/* A place in the product. */
typedef struct box {
    int64_t start[AXES];
} box;

typedef struct panel {
    float *memory;
    tensor wide;
    const char *source; /* what it holds */
    int64_t sizes[RANK];
} panel;

static int64_t count_along(const product *p, int axis) { return (p->sizes[axis] + p->tile[axis] - 1) / p->tile[axis]; }

/* Gives the sizes of the matrices' part in the box, and returns its address. */
static char *locate(const product *p, const matrices *of, const int *axes, const box *at, int64_t *sizes) {
    char *data = of->data;
    for (int dim = 0; dim < RANK; dim++) {
        int64_t start = at->start[axes[dim]], rest = p->sizes[axes[dim]] - start, most = p->tile[axes[dim]];
        sizes[dim] = rest < most ? rest : most;
        data += start * of->strides[dim] * NARROW_BYTES;
    }
    return data;
}

static bool wrap(void *data, const int64_t *sizes, const int64_t *strides, int32_t dtype, tensor *result) {
    return !shim.from_blob(data, RANK, sizes, strides, 0, dtype, shim.cpu(), 0, result);
}

static void clear(panel *it) {
    if (it->wide) shim.release(it->wide);
    it->wide = NULL;
}

static bool lies_by_columns(const matrices *it) { return it->strides[1] && it->strides[1] < it->strides[2]; }

/* Gives a panel a shape. It lies by rows or by columns as `like` does, so that no copy transposes. */
static bool reshape(panel *it, const int64_t *sizes, const matrices *like) {
    bool by_columns = lies_by_columns(like);
    int64_t strides[RANK] = {sizes[1] * sizes[2], by_columns ? 1 : sizes[2], by_columns ? sizes[1] : 1};
    clear(it);
    for (int dim = 0; dim < RANK; dim++) it->sizes[dim] = sizes[dim];
    return wrap(it->memory, sizes, strides, shim.float32(), &it->wide);
}

static bool transfer(const product *p, const panel *it, char *data, const matrices *of, bool is_widening) {
    tensor narrow;
    if (!wrap(data, it->sizes, of->strides, p->dtype, &narrow)) return false;
    bool copied = !(is_widening ? shim.copy(it->wide, narrow, 0) : shim.copy(narrow, it->wide, 0));
    shim.release(narrow);
    return copied;
}

/* Returns false if the panel is left to torch's copy. */
static bool widen_by_runs(const product *p, const panel *it, const char *data, const matrices *of) {
    int along = lies_by_columns(of) ? 1 : 2, across = 3 - along;
    runs each = {it->sizes[across], it->sizes[along], of->strides[across]};
    bool is_done = p->has_avx2 && of->strides[along] == 1;
    for (int64_t item = 0; is_done && item < it->sizes[0]; item++) {
        const uint16_t *from = (const uint16_t *)data + item * of->strides[0];
        is_done = widen_runs(it->memory + item * each.count * each.length, from, each, p->dtype == shim.float16());
    }
    return is_done;
}

static bool widen(const product *p, panel *into, const matrices *of, const int *axes, const box *at) {
    int64_t sizes[RANK];
    char *data = locate(p, of, axes, at, sizes);
    if (data == into->source && !memcmp(sizes, into->sizes, sizeof sizes)) return true;
    into->source = data;
    return reshape(into, sizes, of) && (widen_by_runs(p, into, data, of) || transfer(p, into, data, of, true));
}

static bool multiply_tile(const product *p, box at, panel *total, panel *left, panel *right) {
    int64_t sizes[RANK];
    char *addend = p->beta ? locate(p, &p->addend, RESULT_AXES, &at, sizes) : NULL;
    char *out = locate(p, &p->out, RESULT_AXES, &at, sizes);
    if (!reshape(total, sizes, &p->out)) return false;
    if (addend && !transfer(p, total, addend, &p->addend, true)) return false;
    double beta = p->beta;
    for (int64_t end = p->is_summed ? p->sizes[ITEM] : at.start[ITEM] + 1; at.start[ITEM] < end; at.start[ITEM]++) {
        for (at.start[DEPTH] = 0; at.start[DEPTH] < p->sizes[DEPTH]; at.start[DEPTH] += p->tile[DEPTH]) {
            if (!widen(p, left, &p->left, LEFT_AXES, &at) || !widen(p, right, &p->right, RIGHT_AXES, &at)) return false;
            if (shim.baddbmm(total->wide, total->wide, left->wide, right->wide, beta, p->alpha)) return false;
            beta = 1;
        }
    }
    return transfer(p, total, out, &p->out, false);
}

/* Takes the next tile, if there is one. */
static bool take_tile(product *p, box *at) {
    int64_t number = __atomic_fetch_add(&p->next_tile, 1, __ATOMIC_RELAXED);
    for (int axis = COLUMN; axis >= ITEM; axis--) {
        int64_t count = axis == ITEM && p->is_summed ? 1 : count_along(p, axis);
        at->start[axis] = number % count * p->tile[axis];
        number /= count;
    }
    return number == 0;
}

static void work(int64_t worker, int64_t Py_UNUSED(end), void *context) {
    product *p = context;
    float *memory = p->scratch + worker * 3 * p->panel_floats;
    panel total = {.memory = memory}, left = {.memory = memory + p->panel_floats};
    panel right = {.memory = memory + 2 * p->panel_floats};
    for (box at = {{0}}; take_tile(p, &at);)
        if (!multiply_tile(p, at, &total, &left, &right)) __atomic_store_n(&p->has_failed, true, __ATOMIC_RELAXED);
    clear(&total);
    clear(&left);
    clear(&right);
}

/* From (address, strides), where one matrix has two strides. */
static int read_matrices(PyObject *given, void *result) {
    matrices *it = result;
    PyObject *strides;
    if (!PyArg_ParseTuple(given, "O&O!", read_address, &it->data, &PyTuple_Type, &strides)) return 0;
    for (Py_ssize_t dim = RANK - 1, at = PyTuple_Size(strides) - 1; dim >= 0; dim--, at--)
        it->strides[dim] = at < 0 ? 0 : PyLong_AsLongLong(PyTuple_GetItem(strides, at));
    return !PyErr_Occurred();
}

static int read_sizes(PyObject *given, void *result) {
    long long sizes[AXES];
    if (!PyArg_ParseTuple(given, "LLLL", &sizes[ITEM], &sizes[ROW], &sizes[COLUMN], &sizes[DEPTH])) return 0;
    for (int axis = 0; axis < AXES; axis++) ((int64_t *)result)[axis] = sizes[axis];
    return 1;
}

/* out = beta * addend + alpha * left @ right. _patch/products/matrices.py has checked every argument. */
PyObject *multiply(PyObject *Py_UNUSED(module), PyObject *args) {
    product p = {0};
    int workers, panel_floats, status;
    if (!PyArg_ParseTuple(args, "(iO&O&p)O&O&O&O&(dd)(O&ii)p", &p.dtype, read_sizes, p.sizes, read_sizes, p.tile,
                          &p.is_summed, read_matrices, &p.out, read_matrices, &p.addend, read_matrices, &p.left,
                          read_matrices, &p.right, &p.beta, &p.alpha, read_address, &p.scratch, &workers,
                          &panel_floats, &p.has_avx2))
        return NULL;
    p.panel_floats = panel_floats;
    Py_BEGIN_ALLOW_THREADS
    status = shim.parallel_for(0, workers, 1, work, &p);
    Py_END_ALLOW_THREADS
    if (status || p.has_failed) return PyErr_Format(PyExc_RuntimeError, "torch failed on a tile of a widened product");
    return Py_BuildValue("");
}
