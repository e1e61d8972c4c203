/* goptim: optimizer steps and random samplers on memory that the caller owns.
 *
 * The library keeps nothing between calls, and any thread may call it. A call checks all of its input
 * before it writes anything. It returns a status and, if `error` is not NULL, says there what was wrong.
 * A process made by fork() must not call the copy of the library that it inherited.
 */
#ifndef GOPTIM_H
#define GOPTIM_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Grows when the interface does. A library serves every version up to its own. */
#define GOPTIM_ABI_VERSION 1

enum goptim_status {
    GOPTIM_OK,
    GOPTIM_BAD_TENSOR, /* nothing was written */
    GOPTIM_BAD_VALUE,  /* a scalar argument is out of range; nothing was written */
    GOPTIM_FAILED      /* a memory fault or a device error; some elements may have been written */
};

enum goptim_dtype {
    GOPTIM_FLOAT32,
    GOPTIM_FLOAT16,
    GOPTIM_BFLOAT16,
    GOPTIM_FLOAT64,
    GOPTIM_INT8,  /* block-quantised moments */
    GOPTIM_INT16, /* compensation */
    GOPTIM_INT32, /* step counters */
    GOPTIM_INT64  /* step counters */
};

enum goptim_device { GOPTIM_CPU, GOPTIM_METAL };

enum goptim_rule {
    GOPTIM_ADAM, /* AdamW when `decoupled` is set */
    GOPTIM_AMSGRAD,
    GOPTIM_ADAMAX,
    GOPTIM_ADAMAX_UPDATE /* writes the amount to subtract to `weight`, and never reads it */
};

enum goptim_rounding { GOPTIM_NEAREST, GOPTIM_STOCHASTIC, GOPTIM_COMPENSATED };

enum goptim_distribution { GOPTIM_UNIFORM, GOPTIM_NORMAL, GOPTIM_EXPONENTIAL, GOPTIM_STABLE_S1, GOPTIM_STABLE_S0 };

/* A view of a storage. Every element must lie within the storage, which needs no alignment. */
typedef struct goptim_tensor {
    void *storage; /* on Metal, the id<MTLBuffer> */
    int64_t storage_bytes;
    int64_t offset;         /* of the first element, in elements */
    const int64_t *shape;   /* `rank` sizes */
    const int64_t *strides; /* in elements; NULL for row-major */
    int32_t rank;           /* 0 to 64 */
    int32_t dtype;          /* goptim_dtype */
    int32_t device;         /* goptim_device */
} goptim_tensor;

typedef struct goptim_hyper {
    double lr, beta1, beta2, eps, weight_decay;
    int32_t rule;     /* goptim_rule */
    int32_t rounding; /* goptim_rounding; matters for 16-bit weights and moments */
    int32_t decoupled, maximize, bias_correction; /* each 0 or 1 */
} goptim_hyper;

/* One weight with its gradient and state. State starts as zeros. Tensors that do not apply are NULL. */
typedef struct goptim_param {
    const goptim_tensor *weight;
    const goptim_tensor *grad;           /* never written */
    const goptim_tensor *exp_avg;        /* the weight's shape; if INT8, contiguous with one more dimension of 1 */
    const goptim_tensor *exp_avg_sq;     /* likewise; Adamax's exp_inf */
    const goptim_tensor *max_exp_avg_sq; /* likewise; AMSGRAD only */
    const goptim_tensor *compensation;   /* INT16; for 16-bit weights under COMPENSATED only */
    const goptim_tensor *exp_avg_scale;  /* for an INT8 moment: one FLOAT32 per 128 elements, rounded up */
    const goptim_tensor *exp_avg_sq_scale;
    const goptim_tensor *max_exp_avg_sq_scale;
    /* Steps taken: one FLOAT32, FLOAT64, INT32 or INT64 on the CPU. Each parameter adds 1, so each needs its own. */
    const goptim_tensor *step;
    const goptim_hyper *hyper;
    uint32_t position; /* with the seed and the step, keys the rounding noise */
} goptim_param;

/* GOMP_parallel's signature: calls work(data) on a team of threads and waits for all of them. */
typedef void (*goptim_parallel)(void (*work)(void *), void *data, unsigned threads, unsigned flags);

/* The CPU threads of a call. NULL in its place means the library's own threads, on every core. */
typedef struct goptim_threads {
    goptim_parallel parallel; /* NULL for the library's own threads */
    int32_t count;            /* the most to use; 0 for every core */
} goptim_threads;

/* What to draw. Fields that the distribution lacks are ignored. */
typedef struct goptim_draw {
    uint64_t seed;
    double loc, scale;    /* NORMAL: mean and standard deviation. STABLE: location and scale */
    double rate;          /* EXPONENTIAL */
    double alpha, beta;   /* STABLE */
    int32_t distribution; /* goptim_distribution */
} goptim_draw;

typedef struct goptim_error {
    int64_t index;      /* of the parameter or tensor at fault, or -1 */
    char message[1024]; /* UTF-8, NUL-terminated */
} goptim_error;

/* The library's GOPTIM_ABI_VERSION. */
int32_t goptim_abi_version(void);

/* Steps every parameter, with gradients multiplied by `grad_scale` (1 for none).
 * Parameters that share memory are updated in order. */
int32_t goptim_step(const goptim_param *params, int64_t count, double grad_scale, uint64_t seed,
                    const goptim_threads *threads, goptim_error *error);

/* Stores the sum of the squares of all elements in `sum`. To clip gradients to a norm, pass
 * min(1, norm / (sqrt(sum) + 1e-6)) to goptim_step as `grad_scale`. */
int32_t goptim_sum_squares(const goptim_tensor *tensors, int64_t count, double *sum,
                           const goptim_threads *threads, goptim_error *error);

/* Fills a FLOAT32, FLOAT16 or BFLOAT16 tensor. A value depends on the draw and its row-major index alone. */
int32_t goptim_fill(const goptim_tensor *out, const goptim_draw *draw, const goptim_threads *threads,
                    goptim_error *error);

/* Stores the name of the instruction set in use. The GOPTIM_ISA environment variable forces one. */
int32_t goptim_isa(char name[16], goptim_error *error);

#ifdef __cplusplus
}
#endif

#endif
