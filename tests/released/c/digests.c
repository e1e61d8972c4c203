/* Prints a digest of what each call wrote. digests.txt holds those of the released library. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "goptim.h"

/* Enough elements for threads to share, with a partial block at the end. */
enum { ROWS = 131, COLUMNS = 307, LENGTH = ROWS * COLUMNS, BLOCKS = (LENGTH + 127) / 128, STEPS = 3, MOMENTS = 3 };

static const int64_t shape[] = {ROWS, COLUMNS, 1}, blocks[] = {BLOCKS}, transposed[] = {1, ROWS};
static const size_t widths[] = {4, 2, 2, 8, 1, 2, 4, 8}; /* by goptim_dtype */
static const char *const dtypes[] = {"float32", "float16", "bfloat16", "float64", "int8"};
static const char *const rules[] = {"adam", "amsgrad", "adamax", "adamax_update"};
static const char *const roundings[] = {"nearest", "stochastic", "compensated"};
static goptim_error error;

static void require_ok(int32_t status) {
    if (status == GOPTIM_OK) return;
    fprintf(stderr, "status %" PRId32 ": %s\n", status, error.message);
    exit(1);
}

static goptim_tensor zeros(int32_t dtype, const int64_t *sizes, int32_t rank) {
    size_t count = 1;
    for (int32_t i = 0; i < rank; i++) count *= (size_t)sizes[i];
    void *storage = calloc(count, widths[dtype]);
    if (!storage) abort();
    return (goptim_tensor){storage, (int64_t)(count * widths[dtype]), 0, sizes, NULL, rank, dtype, GOPTIM_CPU};
}

/* Values of either sign between 1/16 and 1, made of integers so that no compiler or CPU changes them. */
static void set_values(const goptim_tensor *tensor, uint32_t salt) {
    for (uint32_t i = 0; i < LENGTH; i++) {
        uint32_t mixed = (i + salt * LENGTH) * UINT32_C(2654435761);
        uint64_t sign = mixed >> 31, exponent = mixed >> 29 & 3, mantissa = mixed >> 22 & 127;
        if (tensor->dtype == GOPTIM_FLOAT64)
            ((uint64_t *)tensor->storage)[i] = sign << 63 | (1019 + exponent) << 52 | mantissa << 45;
        else if (tensor->dtype == GOPTIM_FLOAT32)
            ((uint32_t *)tensor->storage)[i] = (uint32_t)(sign << 31 | (123 + exponent) << 23 | mantissa << 16);
        else if (tensor->dtype == GOPTIM_BFLOAT16)
            ((uint16_t *)tensor->storage)[i] = (uint16_t)(sign << 15 | (123 + exponent) << 7 | mantissa);
        else
            ((uint16_t *)tensor->storage)[i] = (uint16_t)(sign << 15 | (11 + exponent) << 10 | mantissa << 3);
    }
}

/* Prints the FNV-1a hash of the tensors' bytes, and frees them. */
static void print_digest(const goptim_tensor *tensors, size_t count) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t t = 0; t < count; t++) {
        const unsigned char *bytes = tensors[t].storage;
        for (int64_t i = 0; i < tensors[t].storage_bytes; i++) hash = (hash ^ bytes[i]) * UINT64_C(0x100000001b3);
        free(tensors[t].storage);
    }
    printf(" %016" PRIx64 "\n", hash);
}

static void in_turn(void (*work)(void *), void *data, unsigned threads, unsigned flags) {
    (void)flags;
    for (unsigned i = 0; i < threads; i++) work(data);
}

/* The bits of `variant` choose the flags, the counter's dtype, the gradient's layout and the threads. */
static void print_steps(int32_t rule, int32_t weight_dtype, int32_t moment_dtype, int32_t rounding, unsigned variant) {
    enum { WEIGHT, GRAD, STEP, COMPENSATION, MOMENT, SCALE = MOMENT + MOMENTS, TENSORS = SCALE + MOMENTS };
    const int32_t counters[] = {GOPTIM_FLOAT32, GOPTIM_FLOAT64, GOPTIM_INT32, GOPTIM_INT64};
    const goptim_threads teams[] = {{.count = 0}, {.count = 1}, {.parallel = in_turn, .count = 3}};
    const int updates = rule == GOPTIM_ADAMAX_UPDATE, quantised = moment_dtype == GOPTIM_INT8;
    const int adam = rule == GOPTIM_ADAM || rule == GOPTIM_AMSGRAD;
    const double values[] = {0.01, 0.8, 0.95, 1e-6, updates ? 0 : 0.1, adam && variant & 1, variant >> 1 & 1, !(variant & 4)};
    const goptim_settings settings = {sizeof settings, rule, rounding, 8, values};
    goptim_tensor t[TENSORS];
    t[WEIGHT] = zeros(weight_dtype, shape, 2);
    t[GRAD] = zeros(weight_dtype, shape, 2);
    t[GRAD].strides = variant % 5 == 4 ? transposed : NULL;
    t[STEP] = zeros(counters[variant % 4], NULL, 0);
    t[COMPENSATION] = zeros(GOPTIM_INT16, shape, 2);
    for (int i = 0; i < MOMENTS; i++) {
        t[MOMENT + i] = zeros(moment_dtype, shape, quantised ? 3 : 2);
        t[SCALE + i] = zeros(GOPTIM_FLOAT32, blocks, 1);
    }
    goptim_update update = {.size = sizeof update, .position = variant, .settings = &settings, .weight = &t[WEIGHT],
                            .grad = &t[GRAD], .counter = &t[STEP],
                            .compensation = rounding == GOPTIM_COMPENSATED ? &t[COMPENSATION] : NULL};
    for (int i = 0; i < (rule == GOPTIM_AMSGRAD ? 3 : 2); i++) {
        update.slots[i] = &t[MOMENT + i];
        update.scales[i] = quantised ? &t[SCALE + i] : NULL;
    }
    goptim_call call = {.size = sizeof call, .updates = &update, .count = 1, .seed = UINT64_C(0x8000000000000007)};
    set_values(&t[WEIGHT], 0);
    for (uint32_t step = 1; step <= STEPS; step++) {
        set_values(&t[GRAD], step);
        call.grad_scale = 1.0 / step;
        require_ok(goptim_apply(&call, &teams[variant % 3], &error));
    }
    printf("%s %s %s %s %u", rules[rule], dtypes[weight_dtype], dtypes[moment_dtype], roundings[rounding], variant);
    print_digest(t, TENSORS);
}

static void print_every_step(void) {
    unsigned variant = 0;
    for (int32_t rule = GOPTIM_ADAM; rule <= GOPTIM_ADAMAX; rule++)
        for (int32_t weight = GOPTIM_FLOAT32; weight <= GOPTIM_FLOAT64; weight++)
            for (int32_t moment = GOPTIM_FLOAT32; moment <= GOPTIM_INT8; moment++) {
                int32_t last = widths[weight] == 2 ? GOPTIM_COMPENSATED : GOPTIM_STOCHASTIC;
                for (int32_t rounding = GOPTIM_NEAREST; rounding <= last; rounding++)
                    print_steps(rule, weight, moment, rounding, variant++);
            }
    for (int32_t weight = GOPTIM_FLOAT32; weight <= GOPTIM_FLOAT64; weight++)
        print_steps(GOPTIM_ADAMAX_UPDATE, weight, GOPTIM_FLOAT32, GOPTIM_NEAREST, 0);
}

static void print_sum_squares(void) {
    goptim_tensor tensors[4];
    for (int32_t dtype = GOPTIM_FLOAT32; dtype <= GOPTIM_FLOAT64; dtype++) {
        tensors[dtype] = zeros(dtype, shape, 2);
        set_values(&tensors[dtype], (uint32_t)dtype);
    }
    goptim_tensor sum = zeros(GOPTIM_FLOAT64, NULL, 0);
    require_ok(goptim_sum_squares(tensors, 4, sum.storage, NULL, &error));
    printf("sum_squares");
    print_digest(&sum, 1);
    for (int i = 0; i < 4; i++) free(tensors[i].storage);
}

static void print_fills(void) {
    for (int32_t distribution = GOPTIM_UNIFORM; distribution <= GOPTIM_STABLE_S0; distribution++)
        for (int32_t dtype = GOPTIM_FLOAT32; dtype <= GOPTIM_BFLOAT16; dtype++) {
            const goptim_draw draw = {42, 3, 2, 0.5, 1.5, 0.25, distribution};
            goptim_tensor out = zeros(dtype, shape, 2);
            require_ok(goptim_fill(&out, &draw, NULL, &error));
            printf("fill %" PRId32 " %s", distribution, dtypes[dtype]);
            print_digest(&out, 1);
        }
}

/* A refusal gives its status and its parameter, and writes nothing. */
static void print_refusals(void) {
    double values[] = {0.01, 0.8, 0.95, 1e-6, 0, 0, 0, 1};
    const goptim_settings settings = {sizeof settings, GOPTIM_ADAM, GOPTIM_NEAREST, 8, values};
    goptim_tensor t[5];
    for (int i = 0; i < 5; i++) t[i] = zeros(GOPTIM_FLOAT32, shape, i < 4 ? 2 : 0);
    goptim_update updates[2] = {
        {.size = sizeof *updates, .settings = &settings, .weight = &t[0], .grad = &t[1], .slots = {&t[2], &t[3]},
         .counter = &t[4]},
    };
    updates[1] = updates[0];
    updates[1].slots[1] = NULL;
    goptim_call call = {.size = sizeof call, .updates = updates, .count = 2, .grad_scale = 1};
    int32_t status = goptim_apply(&call, NULL, &error);
    printf("missing moment %" PRId32 " %" PRId64 "\n", status, error.index);
    values[2] = 1;
    call.count = 1;
    status = goptim_apply(&call, NULL, &error);
    printf("bad beta %" PRId32 " %" PRId64 "\n", status, error.index);
    printf("after the refusals");
    print_digest(t, 5);
}

int main(void) {
    print_every_step();
    print_sum_squares();
    print_fills();
    print_refusals();
    return 0;
}
