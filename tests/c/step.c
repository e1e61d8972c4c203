/* Uses the library through its header alone. Exits with 0 if every check passes. */
#include <fenv.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "goptim.h"

#define CHECK(condition) check((condition), #condition, __LINE__)
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Enough elements for threads to share, with a partial vector at the end. */
enum { ROWS = 131, COLUMNS = 307, LENGTH = ROWS * COLUMNS, BLOCKS = (LENGTH + 127) / 128, STEPS = 3 };

static const int64_t shape[] = {ROWS, COLUMNS, 1}, blocks[] = {BLOCKS};

/* The values of Adam and its relatives. */
enum { LR, BETA1, BETA2, EPS, WEIGHT_DECAY, DECOUPLED, MAXIMIZE, BIAS_CORRECTION, VALUES };

#define SETTINGS(rule, rounding, ...) {sizeof(goptim_settings), rule, rounding, VALUES, (const double[]){__VA_ARGS__}}

static const goptim_settings adamw = SETTINGS(GOPTIM_ADAM, GOPTIM_NEAREST, 1e-2, 0.9, 0.999, 1e-8, 0.1, 1, 0, 1);
static goptim_error error;

static void check(int passed, const char *condition, int line) {
    if (passed) return;
    fprintf(stderr, "step.c:%d: %s is false. The last error was \"%s\"\n", line, condition, error.message);
    exit(1);
}

static goptim_tensor tensor(void *storage, size_t bytes, int32_t dtype, const int64_t *sizes, int32_t rank) {
    return (goptim_tensor){storage, (int64_t)bytes, 0, sizes, NULL, rank, dtype, GOPTIM_CPU};
}

static int32_t apply(const goptim_update *updates, int64_t count, double grad_scale, uint64_t seed,
                     const goptim_threads *threads, goptim_error *report) {
    goptim_call call = {.size = sizeof call, .updates = updates, .count = count, .grad_scale = grad_scale, .seed = seed};
    return goptim_apply(&call, threads, report);
}

typedef struct values {
    float weight[LENGTH], grad[LENGTH], first[LENGTH], second[LENGTH], max_second[LENGTH];
    int64_t steps;
} values;

static values now, saved;
static goptim_tensor weight, grad, first, second, max_second, step;

/* Starts `now` afresh, and describes it. */
static goptim_update start(const goptim_settings *settings) {
    memset(&now, 0, sizeof now);
    for (int i = 0; i < LENGTH; i++) {
        now.weight[i] = (float)(i % 101 - 50) / 32;
        now.grad[i] = (float)(i % 37 * 2 - 37) / 4;
    }
    weight = grad = first = second = max_second = tensor(now.weight, sizeof now.weight, GOPTIM_FLOAT32, shape, 2);
    grad.storage = now.grad;
    first.storage = now.first;
    second.storage = now.second;
    max_second.storage = now.max_second;
    step = tensor(&now.steps, sizeof now.steps, GOPTIM_INT64, NULL, 0);
    return (goptim_update){.size = sizeof(goptim_update), .settings = settings, .weight = &weight, .grad = &grad,
                           .slots = {&first, &second, settings->rule == GOPTIM_AMSGRAD ? &max_second : NULL},
                           .counter = &step};
}

/* Gradients shrink, so that AMSGrad differs from Adam. */
static double grad_scale(int t) { return 4.0 / (1 << 2 * t); }

static void take_steps(const goptim_update *update, const goptim_threads *threads) {
    for (int t = 1; t <= STEPS; t++) CHECK(apply(update, 1, grad_scale(t), 0, threads, &error) == GOPTIM_OK);
    CHECK(now.steps == STEPS);
}

/* One weight after take_steps, by the published formulas. */
static double reference(const goptim_settings *settings, double w, double gradient) {
    const double *h = settings->values;
    double m = 0, v = 0, largest = 0;
    for (int t = 1; t <= STEPS; t++) {
        double g = gradient * grad_scale(t) * (h[MAXIMIZE] ? -1 : 1) + (h[DECOUPLED] ? 0 : h[WEIGHT_DECAY] * w);
        double correction1 = h[BIAS_CORRECTION] ? 1 - pow(h[BETA1], t) : 1;
        double correction2 = h[BIAS_CORRECTION] ? 1 - pow(h[BETA2], t) : 1;
        if (h[DECOUPLED]) w *= 1 - h[LR] * h[WEIGHT_DECAY];
        m = h[BETA1] * m + (1 - h[BETA1]) * g;
        if (settings->rule == GOPTIM_ADAMAX) {
            v = fmax(h[BETA2] * v, fabs(g) + h[EPS]);
            w -= h[LR] * m / correction1 / v;
        } else {
            v = h[BETA2] * v + (1 - h[BETA2]) * g * g;
            largest = settings->rule == GOPTIM_AMSGRAD ? fmax(largest, v) : v;
            w -= h[LR] * m / correction1 / (sqrt(largest / correction2) + h[EPS]);
        }
    }
    return w;
}

static void test_rules(void) {
    const goptim_settings cases[] = {
        adamw,
        SETTINGS(GOPTIM_ADAM, GOPTIM_NEAREST, 2e-2, 0.8, 0.9, 1e-3, 0.05, 0, 1, 1),
        SETTINGS(GOPTIM_AMSGRAD, GOPTIM_NEAREST, 1e-2, 0.9, 0.5, 1e-8, 0.1, 1, 0, 0),
        SETTINGS(GOPTIM_ADAMAX, GOPTIM_NEAREST, 1e-2, 0.9, 0.999, 1e-8, 0.05, 0, 0, 1),
    };
    for (int h = 0; h < COUNT(cases); h++) {
        goptim_update update = start(&cases[h]);
        saved = now;
        take_steps(&update, NULL);
        CHECK(memcmp(now.grad, saved.grad, sizeof now.grad) == 0);
        for (int i = 0; i < LENGTH; i += 7)
            CHECK(fabs(now.weight[i] - reference(&cases[h], saved.weight[i], saved.grad[i])) < 1e-6);
    }
}

static unsigned team_calls, numbers_given;

static int next_number(void) { return (int)(++numbers_given % 2); }

/* A team whose members take turns on the calling thread. */
static void in_turn(void (*work)(void *), void *data, unsigned threads, unsigned flags) {
    (void)flags;
    for (unsigned i = 0; i < threads; i++, team_calls++) work(data);
}

static void test_threads_and_rounding_mode_change_no_bit(void) {
    const goptim_threads choices[] = {{.count = 1}, {.count = 3}, {in_turn, 2, NULL}, {in_turn, 2, next_number}};
    goptim_update update = start(&adamw);
    take_steps(&update, NULL);
    saved = now;
    for (int i = 0; i < COUNT(choices); i++) {
        update = start(&adamw);
        CHECK(fesetround(FE_UPWARD) == 0);
        take_steps(&update, &choices[i]);
        volatile float tiny = 1e-30f, sum = 1 + tiny;
        CHECK(fesetround(FE_TONEAREST) == 0);
        CHECK(sum > 1);
        CHECK(memcmp(&now, &saved, sizeof now) == 0);
    }
    CHECK(team_calls == 4 * STEPS && numbers_given == 2 * STEPS);
}

static unsigned team_size(const goptim_update *update, int32_t count) {
    team_calls = 0;
    CHECK(apply(update, 1, 1, 0, &(goptim_threads){.parallel = in_turn, .count = count}, &error) == GOPTIM_OK);
    return team_calls;
}

static void test_a_thread_count_lasts_for_one_call(void) {
    goptim_update update = start(&adamw);
    unsigned every_core = team_size(&update, 0);
    CHECK(team_size(&update, (int32_t)every_core + 5) == every_core + 5);
    CHECK(team_size(&update, 0) == every_core);
}

static void test_strides_and_offset(void) {
    static float transposed[5 + LENGTH];
    const int64_t strides[] = {1, ROWS};
    goptim_update update = start(&adamw);
    take_steps(&update, NULL);
    saved = now;

    update = start(&adamw);
    for (int i = 0; i < LENGTH; i++) transposed[5 + i / COLUMNS + i % COLUMNS * ROWS] = now.grad[i];
    grad = tensor(transposed, sizeof transposed, GOPTIM_FLOAT32, shape, 2);
    grad.strides = strides;
    grad.offset = 5;
    take_steps(&update, NULL);
    CHECK(memcmp(now.weight, saved.weight, sizeof now.weight) == 0);
}

/* Takes one step from bfloat16 ones with 8-bit moments, and returns how many weights fell by one spacing. */
static int step_narrow(int32_t rounding, uint64_t seed, uint32_t position, uint16_t *weights, int16_t *residuals) {
    static int8_t codes[2][LENGTH];
    static float scales[2][BLOCKS];
    const goptim_settings settings = SETTINGS(GOPTIM_ADAM, rounding, 0x1p-10, 0.9, 0.999, 0, 0, 1, 0, 1);
    goptim_update update = start(&settings);
    memset(codes, 0, sizeof codes);
    memset(scales, 0, sizeof scales);
    for (int i = 0; i < LENGTH; i++) {
        weights[i] = 0x3f80;
        now.grad[i] = 1;
    }
    weight = tensor(weights, LENGTH * sizeof *weights, GOPTIM_BFLOAT16, shape, 2);
    first = tensor(codes[0], LENGTH, GOPTIM_INT8, shape, 3);
    second = tensor(codes[1], LENGTH, GOPTIM_INT8, shape, 3);
    goptim_tensor first_scale = tensor(scales[0], sizeof scales[0], GOPTIM_FLOAT32, blocks, 1);
    goptim_tensor second_scale = tensor(scales[1], sizeof scales[1], GOPTIM_FLOAT32, blocks, 1);
    goptim_tensor compensation = tensor(residuals, LENGTH * sizeof *residuals, GOPTIM_INT16, shape, 2);
    update.scales[0] = &first_scale;
    update.scales[1] = &second_scale;
    update.compensation = residuals ? &compensation : NULL;
    update.position = position;
    CHECK(apply(&update, 1, 1, seed, NULL, &error) == GOPTIM_OK);
    CHECK(scales[0][BLOCKS - 1] == 0.1f && scales[1][BLOCKS - 1] == 0.001f);
    int fallen = 0;
    for (int i = 0; i < LENGTH; i++) fallen += weights[i] == 0x3f7f;
    return fallen;
}

/* The step is a quarter of the spacing of bfloat16 below 1. */
static void test_narrow_storage(void) {
    static uint16_t a[LENGTH], b[LENGTH];
    static int16_t residuals[LENGTH];
    CHECK(step_narrow(GOPTIM_NEAREST, 0, 0, a, NULL) == 0);
    CHECK(step_narrow(GOPTIM_COMPENSATED, 0, 0, a, residuals) == 0 && residuals[LENGTH - 1] == -65536 / 4);
    CHECK(abs(step_narrow(GOPTIM_STOCHASTIC, 0, 0, a, NULL) - LENGTH / 4) < 450); /* five deviations */
    CHECK(step_narrow(GOPTIM_STOCHASTIC, 0, 0, b, NULL) > 0 && memcmp(a, b, sizeof a) == 0);
    CHECK(step_narrow(GOPTIM_STOCHASTIC, UINT64_C(1) << 63, 0, b, NULL) > 0 && memcmp(a, b, sizeof a) != 0);
    CHECK(step_narrow(GOPTIM_STOCHASTIC, 0, 1, b, NULL) > 0 && memcmp(a, b, sizeof a) != 0);
}

static void test_sum_squares(void) {
    start(&adamw);
    const goptim_tensor both[] = {weight, grad};
    double sum = 0, exact = 0;
    for (int i = 0; i < LENGTH; i++) exact += now.weight[i] * now.weight[i] + now.grad[i] * now.grad[i];
    CHECK(goptim_sum_squares(both, 2, &sum, NULL, &error) == GOPTIM_OK && sum == exact);
    CHECK(goptim_sum_squares(NULL, 0, &sum, NULL, &error) == GOPTIM_OK && sum == 0);
}

static void test_fill(void) {
    start(&adamw);
    const goptim_draw normal = {.distribution = GOPTIM_NORMAL, .seed = 42, .loc = 3, .scale = 2};
    CHECK(goptim_fill(&weight, &normal, NULL, &error) == GOPTIM_OK);
    double mean = 0, variance = 0;
    for (int i = 0; i < LENGTH; i++) {
        mean += (double)now.weight[i] / LENGTH;
        variance += pow(now.weight[i] - 3, 2) / LENGTH;
    }
    CHECK(fabs(mean - 3) < 0.05 && fabs(variance - 4) < 0.15);
}

/* The header's numbers must mean what Go's do. The values are those of gosrc/random's examples. */
static void test_each_distribution_is_the_one_named(void) {
    const struct {
        goptim_draw draw;
        double first;
    } cases[] = {
        {{.distribution = GOPTIM_UNIFORM}, 0.3990},
        {{.distribution = GOPTIM_EXPONENTIAL, .rate = 2}, 0.4593},
        {{.distribution = GOPTIM_STABLE_S1, .alpha = 1.5, .beta = 0.5, .scale = 1}, -0.4849},
        /* S0 is S1 less beta * tan(pi * alpha / 2). */
        {{.distribution = GOPTIM_STABLE_S0, .alpha = 1.5, .beta = 0.5, .scale = 1}, -0.4849 + 0.5},
    };
    start(&adamw);
    for (int i = 0; i < COUNT(cases); i++) {
        CHECK(goptim_fill(&weight, &cases[i].draw, NULL, &error) == GOPTIM_OK);
        CHECK(fabs(now.weight[0] - cases[i].first) < 1e-4);
    }
}

static void test_adamax_update_with_the_other_dtypes(void) {
    const goptim_settings settings = SETTINGS(GOPTIM_ADAMAX_UPDATE, GOPTIM_NEAREST, 0.25, 0.5, 0.5, 0, 0, 0, 0, 1);
    double out = NAN;
    uint16_t minus_three = 0xc200;
    int32_t steps = 0;
    goptim_update update = start(&settings);
    weight = tensor(&out, sizeof out, GOPTIM_FLOAT64, NULL, 0);
    grad = tensor(&minus_three, sizeof minus_three, GOPTIM_FLOAT16, NULL, 0);
    step = tensor(&steps, sizeof steps, GOPTIM_INT32, NULL, 0);
    first.rank = second.rank = 0;
    CHECK(apply(&update, 1, 1, 0, NULL, &error) == GOPTIM_OK);
    CHECK(out == -0.25 && now.first[0] == -1.5f && now.second[0] == 3 && steps == 1);
}

static int refused(int32_t status, int32_t want, int64_t index, const char *words) {
    return status == want && error.index == index && strstr(error.message, words) && !memcmp(&now, &saved, sizeof now);
}

static void test_refusals(void) {
    goptim_update updates[2];
    updates[0] = updates[1] = start(&adamw);
    saved = now;
    goptim_tensor bad = grad;
    updates[1].grad = &bad;
    bad.storage_bytes--;
    CHECK(refused(apply(updates, 2, 1, 0, NULL, &error), GOPTIM_BAD_TENSOR, 1, "the gradient spans bytes"));
    CHECK(apply(updates, 2, 1, 0, NULL, NULL) == GOPTIM_BAD_TENSOR);
    bad.rank = 65;
    CHECK(refused(apply(updates, 2, 1, 0, NULL, &error), GOPTIM_BAD_TENSOR, 1, "rank 65"));
    bad = tensor(now.grad, sizeof now.grad, GOPTIM_FLOAT32, NULL, 2);
    CHECK(refused(apply(updates, 2, 1, 0, NULL, &error), GOPTIM_BAD_TENSOR, 1, "as many sizes"));
    updates[1].grad = NULL;
    CHECK(refused(apply(updates, 2, 1, 0, NULL, &error), GOPTIM_BAD_TENSOR, 1, "the gradient is missing"));

    const goptim_settings settings = SETTINGS(GOPTIM_ADAM, GOPTIM_NEAREST, 1e-2, 0.9, 1, 1e-8, 0.1, 1, 0, 1);
    updates[1] = updates[0];
    updates[1].settings = &settings;
    CHECK(refused(apply(updates, 2, 1, 0, NULL, &error), GOPTIM_BAD_VALUE, -1, "beta2 is 1"));
    updates[1].settings = NULL;
    CHECK(refused(apply(updates, 2, 1, 0, NULL, &error), GOPTIM_BAD_TENSOR, 1, "hyperparameters are missing"));
    CHECK(refused(apply(updates, 1, NAN, 0, NULL, &error), GOPTIM_BAD_VALUE, -1, "gradient scale"));
    CHECK(refused(apply(updates, -1, 1, 0, NULL, &error), GOPTIM_BAD_VALUE, -1, "count is -1"));
    CHECK(refused(apply(updates, 1, 1, 0, &(goptim_threads){.count = -2}, &error), GOPTIM_BAD_VALUE, -1,
                  "thread count is -2"));
    CHECK(refused(apply(NULL, 1, 1, 0, NULL, &error), GOPTIM_BAD_VALUE, -1, "updates is NULL"));
    CHECK(apply(NULL, 0, 1, 0, NULL, &error) == GOPTIM_OK);

    double sum;
    const goptim_draw no_rate = {.distribution = GOPTIM_EXPONENTIAL};
    CHECK(refused(goptim_sum_squares(&step, 1, &sum, NULL, &error), GOPTIM_BAD_TENSOR, 0, "is int64"));
    CHECK(refused(goptim_sum_squares(&grad, 1, NULL, NULL, &error), GOPTIM_BAD_VALUE, -1, "sum is NULL"));
    CHECK(refused(goptim_fill(&weight, &no_rate, NULL, &error), GOPTIM_BAD_VALUE, -1, "rate is 0"));
    CHECK(refused(goptim_fill(&weight, NULL, NULL, &error), GOPTIM_BAD_VALUE, -1, "draw is NULL"));
    CHECK(refused(goptim_fill(NULL, &no_rate, NULL, &error), GOPTIM_BAD_VALUE, -1, "is NULL"));
    CHECK(refused(goptim_isa(NULL, &error), GOPTIM_BAD_VALUE, -1, "name is NULL"));
}

int main(void) {
    char isa[16];
    CHECK(goptim_abi_version() == GOPTIM_ABI_VERSION);
    CHECK(goptim_isa(isa, &error) == GOPTIM_OK);
    test_rules();
    test_threads_and_rounding_mode_change_no_bit();
    test_a_thread_count_lasts_for_one_call();
    test_strides_and_offset();
    test_narrow_storage();
    test_adamax_update_with_the_other_dtypes();
    test_sum_squares();
    test_fill();
    test_each_distribution_is_the_one_named();
    test_refusals();
    printf("passed on %s\n", isa);
    return 0;
}
