/* Uses goptim_apply through the header alone. Exits with 0 if every check passes. */
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "goptim.h"

#define CHECK(condition) check((condition), #condition, __LINE__)

/* Enough elements for threads to share, with a partial block at the end. */
enum { LENGTH = 40001, BLOCKS = (LENGTH + 127) / 128, SEED = 5, POSITION = 3 };

static const double values[] = {1e-2, 0.9, 0.999, 1e-8, 0.1, 1, 0, 1};
static const goptim_settings adamw = {sizeof adamw, GOPTIM_ADAM, GOPTIM_COMPENSATED, 8, values};
static goptim_error error;

static void check(int passed, const char *condition, int line) {
    if (passed) return;
    fprintf(stderr, "apply.c:%d: %s is false. The last error was \"%s\"\n", line, condition, error.message);
    exit(1);
}

/* bfloat16 weights with compensation and 8-bit moments. */
typedef struct memory {
    uint16_t weight[LENGTH];
    int16_t compensation[LENGTH];
    int8_t codes[2][LENGTH];
    float grad[LENGTH], scales[2][BLOCKS], steps;
} memory;

static memory now, wanted;

static void start(void) {
    memset(&now, 0, sizeof now);
    for (int i = 0; i < LENGTH; i++) {
        now.weight[i] = (uint16_t)(0x3f00 + i % 251);
        now.grad[i] = (float)(i % 37 * 2 - 37) / 4;
    }
}

static int as_wanted(void) { return memcmp(&now, &wanted, sizeof now) == 0; }

/* The tensors of some consecutive elements of `now`. */
typedef struct piece {
    int64_t shape[2], blocks;
    goptim_tensor weight, grad, compensation, codes[2], scales[2], counter;
} piece;

#define VIEW(array, from, sizes, rank, dtype) (goptim_tensor){array, sizeof array, from, sizes, NULL, rank, dtype, GOPTIM_CPU}

static goptim_update describe(piece *p, int64_t from, int64_t to) {
    *p = (piece){.shape = {to - from, 1}, .blocks = (to - from + 127) / 128};
    p->weight = VIEW(now.weight, from, p->shape, 1, GOPTIM_BFLOAT16);
    p->grad = VIEW(now.grad, from, p->shape, 1, GOPTIM_FLOAT32);
    p->compensation = VIEW(now.compensation, from, p->shape, 1, GOPTIM_INT16);
    p->counter = (goptim_tensor){.storage = &now.steps, .storage_bytes = sizeof now.steps};
    goptim_update update = {.size = sizeof update, .position = POSITION, .settings = &adamw, .first = from,
                            .weight = &p->weight, .grad = &p->grad, .compensation = &p->compensation,
                            .counter = &p->counter};
    for (int i = 0; i < 2; i++) {
        p->codes[i] = VIEW(now.codes[i], from, p->shape, 2, GOPTIM_INT8);
        p->scales[i] = VIEW(now.scales[i], from / 128, &p->blocks, 1, GOPTIM_FLOAT32);
        update.slots[i] = &p->codes[i];
        update.scales[i] = &p->scales[i];
    }
    return update;
}

static goptim_call call_of(const goptim_update *updates, int64_t count) {
    return (goptim_call){.size = sizeof(goptim_call), .updates = updates, .count = count, .grad_scale = 1, .seed = SEED};
}

/* Fills `wanted` by stepping the whole tensor without clipping, and starts `now` afresh. */
static void want_two_steps(double grad_scale) {
    piece p;
    start();
    const goptim_update update = describe(&p, 0, LENGTH);
    goptim_call call = call_of(&update, 1);
    call.grad_scale = grad_scale;
    for (int t = 0; t < 2; t++) CHECK(goptim_apply(&call, NULL, &error) == GOPTIM_OK);
    memcpy(&wanted, &now, sizeof now);
    start();
    CHECK(!as_wanted());
}

static void test_pieces_give_the_bits_of_the_whole(void) {
    want_two_steps(1);
    piece pieces[2];
    goptim_update updates[] = {describe(&pieces[0], 0, 384), describe(&pieces[1], 384, LENGTH)};
    updates[0].flags = GOPTIM_HOLD;
    goptim_call call = call_of(updates, 2);
    CHECK(goptim_apply(&call, NULL, &error) == GOPTIM_OK);
    CHECK(now.steps == 1);

    for (int i = 1; i >= 0; i--) {
        updates[i].counter = NULL;
        updates[i].step = 2;
        call = call_of(&updates[i], 1);
        CHECK(goptim_apply(&call, NULL, &error) == GOPTIM_OK);
    }
    now.steps = 2;
    CHECK(as_wanted());
}

static void test_clipping(void) {
    piece p;
    double sum;
    start();
    const goptim_update update = describe(&p, 0, LENGTH);
    CHECK(goptim_sum_squares(&p.grad, 1, &sum, NULL, &error) == GOPTIM_OK);
    const double norm = sqrt(sum + 9) * 0.5;
    want_two_steps(0.5 * (2 / (norm + 1e-6)));

    goptim_call call = call_of(&update, 1);
    call.grad_scale = 0.5;
    call.max_norm = 2;
    call.other_squares = 9;
    for (int t = 0; t < 2; t++) CHECK(goptim_apply(&call, NULL, &error) == GOPTIM_OK);
    CHECK(call.norm == norm && !call.skipped && as_wanted());

    call.other_squares = INFINITY;
    CHECK(goptim_apply(&call, NULL, &error) == GOPTIM_OK);
    CHECK(isinf(call.norm) && call.skipped && as_wanted());

    call.flags = GOPTIM_CHECK_ONLY;
    call.other_squares = 0;
    CHECK(goptim_apply(&call, NULL, &error) == GOPTIM_OK);
    CHECK(call.norm == 0 && !call.skipped && as_wanted());
}

static void test_sparse_gradient(void) {
    float table[3] = {1, 1, 1}, first[3] = {0}, second[3] = {0}, rows[3] = {1, -3, 2};
    int64_t named[3] = {2, 0, 0}, shape[] = {3};
    const goptim_tensor weight = VIEW(table, 0, shape, 1, GOPTIM_FLOAT32), grad = VIEW(rows, 0, shape, 1, GOPTIM_FLOAT32),
                        m = VIEW(first, 0, shape, 1, GOPTIM_FLOAT32), v = VIEW(second, 0, shape, 1, GOPTIM_FLOAT32),
                        indices = VIEW(named, 0, shape, 1, GOPTIM_INT64);
    const goptim_update update = {.size = sizeof update, .settings = &adamw, .weight = &weight, .grad = &grad,
                                  .slots = {&m, &v}, .step = 1, .indices = &indices};
    goptim_call call = call_of(&update, 1);
    CHECK(goptim_apply(&call, NULL, &error) == GOPTIM_OK);
    CHECK(fabs(table[0] - 1.009) < 1e-6 && table[1] == 1 && fabs(table[2] - 0.989) < 1e-6);
    named[1] = 3;
    CHECK(goptim_apply(&call, NULL, &error) == GOPTIM_BAD_TENSOR && strstr(error.message, "row 3"));
}

/* Spoils a valid call, which must then be refused with nothing written. */
#define REFUSED(spoil, status, words)                                                       \
    do {                                                                                    \
        piece p;                                                                            \
        goptim_settings settings = adamw;                                                   \
        goptim_update update = describe(&p, 0, LENGTH);                                     \
        goptim_call call = call_of(&update, 1);                                             \
        update.settings = &settings;                                                        \
        start();                                                                            \
        spoil;                                                                              \
        memcpy(&wanted, &now, sizeof now);                                                  \
        CHECK(goptim_apply(&call, NULL, &error) == status && strstr(error.message, words)); \
        CHECK(as_wanted());                                                                 \
    } while (0)

static void test_refusals(void) {
    static const double half_a_flag[] = {1e-2, 0.9, 0.999, 1e-8, 0.1, 1, 0.5, 1};
    CHECK(goptim_apply(NULL, NULL, &error) == GOPTIM_BAD_VALUE);
    REFUSED(call.size = 0, GOPTIM_BAD_VALUE, "the size of goptim_call is 0");
    REFUSED(update.size += 8, GOPTIM_BAD_VALUE, "the size of goptim_update");
    REFUSED(update.size = offsetof(goptim_update, indices), GOPTIM_BAD_VALUE, "the size of goptim_update");
    REFUSED(settings.size = 0, GOPTIM_BAD_VALUE, "the size of goptim_settings");
    REFUSED(call.flags = 1 << 20, GOPTIM_BAD_VALUE, "flags of goptim_call");
    REFUSED(update.flags = 1 << 20, GOPTIM_BAD_VALUE, "flags of goptim_update");
    REFUSED(call.updates = NULL, GOPTIM_BAD_VALUE, "updates is NULL");
    REFUSED(call.count = -1, GOPTIM_BAD_VALUE, "count is -1");
    REFUSED(call.max_norm = -1, GOPTIM_BAD_VALUE, "max_norm is -1");
    REFUSED(settings.rule = 1000, GOPTIM_BAD_VALUE, "rule is 1000");
    REFUSED(settings.value_count = 7, GOPTIM_BAD_VALUE, "value_count is 7, but must be 8 for adam");
    REFUSED(settings.values = NULL, GOPTIM_BAD_VALUE, "values is NULL");
    REFUSED(settings.values = half_a_flag, GOPTIM_BAD_VALUE, "maximize is 0.5, but must be 0 or 1");
    REFUSED(update.settings = NULL, GOPTIM_BAD_TENSOR, "hyperparameters are missing");
    REFUSED(update.counter = NULL, GOPTIM_BAD_TENSOR, "step is missing");
    REFUSED(update.scales[1] = NULL, GOPTIM_BAD_TENSOR, "exp_avg_sq_scale is missing");
    REFUSED(update.slots[3] = &p.grad, GOPTIM_BAD_TENSOR, "slots[3] was given");
    REFUSED(update.first = 100, GOPTIM_BAD_TENSOR, "a multiple of 128");
    REFUSED(now.steps = 1 << 24, GOPTIM_BAD_TENSOR, "float32 cannot advance");
}

int main(void) {
    char names[128];
    CHECK(goptim_isas(NULL, &error) == GOPTIM_BAD_VALUE);
    CHECK(goptim_isas(names, &error) == GOPTIM_OK);
    printf("%s\n", names);
    test_pieces_give_the_bits_of_the_whole();
    test_clipping();
    test_sparse_gradient();
    test_refusals();
    return 0;
}
