/* A stand-in for cuBLAS on the simulated driver. It has only what gradd calls, and refuses whatever
 * cuBLAS's manual forbids or leaves undefined. Products are queued on the handle's stream.
 *
 * $GRADD_SIM_CUBLAS_LOG names a file, which gets a line for each: "TYPE M N K". */
#pragma GCC visibility push(default)
#include <cublas_v2.h>
#pragma GCC visibility pop

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/sim/guests.h"

struct cublasContext {
    CUuuid device;
    CUstream stream;
};

#define OBEY_ORDERS()                                                                              \
    do {                                                                                           \
        const int ordered = gradd_sim_ordered_failure(__func__);                                   \
        if (ordered)                                                                               \
            return (cublasStatus_t)ordered;                                                        \
    } while (0)

static cublasStatus_t refuse(cublasStatus_t status, const char *reason) {
    (void)fprintf(stderr, "simulated cuBLAS: %s\n", reason);
    return status;
}

/* A handle belongs to the context that was current when it was made. */
static bool is_usable(cublasHandle_t handle) {
    CUuuid device;
    return handle && gradd_sim_current_device(&device) == CUDA_SUCCESS &&
           memcmp(&device, &handle->device, sizeof device) == 0;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
    OBEY_ORDERS();
    CUuuid device;
    if (gradd_sim_current_device(&device) != CUDA_SUCCESS)
        return refuse(CUBLAS_STATUS_NOT_INITIALIZED, "no context is current");
    if (!(*handle = calloc(1, sizeof **handle)))
        return CUBLAS_STATUS_ALLOC_FAILED;
    (*handle)->device = device;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    if (!handle)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    free(handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetVersion_v2(cublasHandle_t handle, int *version) {
    (void)handle;
    *version = CUBLAS_VERSION;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS        ? "success"
           : status == CUBLAS_STATUS_ALLOC_FAILED ? "the resource allocation failed"
                                                  : "the simulated call failed";
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t streamId) {
    if (!is_usable(handle))
        return CUBLAS_STATUS_NOT_INITIALIZED;
    handle->stream = streamId;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    if (!is_usable(handle))
        return CUBLAS_STATUS_NOT_INITIALIZED;
    if (mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
        return refuse(CUBLAS_STATUS_INVALID_VALUE, "only the default math mode is simulated");
    return CUBLAS_STATUS_SUCCESS;
}

/* As it lies in memory. */
struct matrix {
    const void *address;
    int rows, columns, stride;
    bool transposed;
    void *view;
};

struct product {
    struct matrix a, b, c;
    int depth;
    bool half;
    float alpha, beta;
};

static float element(const struct matrix *matrix, bool half, size_t row, size_t column) {
    const size_t at =
        matrix->transposed ? row * matrix->stride + column : column * matrix->stride + row;
    if (!half)
        return ((const float *)matrix->view)[at];
    const uint32_t bits = (uint32_t)((const uint16_t *)matrix->view)[at] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void store(const struct matrix *matrix, bool half, size_t at, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (half)
        ((uint16_t *)matrix->view)[at] =
            value == value ? (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16) : 0x7fff;
    else
        ((float *)matrix->view)[at] = value;
}

static bool multiply(void *context, void *to, const void *from) {
    (void)from;
    struct product *p = context;
    p->c.view = to;
    for (size_t column = 0; column < (size_t)p->c.columns; column++) {
        for (size_t row = 0; row < (size_t)p->c.rows; row++) {
            float sum = 0;
            for (size_t k = 0; k < (size_t)p->depth; k++)
                sum += element(&p->a, p->half, row, k) * element(&p->b, p->half, k, column);
            sum *= p->alpha;
            if (p->beta != 0) /* otherwise the output need not hold numbers */
                sum += p->beta * element(&p->c, p->half, row, column);
            store(&p->c, p->half, column * p->c.stride + row, sum);
        }
    }
    free(p);
    return true;
}

static struct matrix matrix_of(const void *address, cublasOperation_t form, int rows, int columns,
                               int stride) {
    const bool transposed = form != CUBLAS_OP_N;
    return (struct matrix){
        address, transposed ? columns : rows, transposed ? rows : columns, stride, transposed,
        NULL};
}

static uint64_t bytes_of(const struct matrix *matrix, bool half) {
    return ((uint64_t)(matrix->columns - 1) * matrix->stride + matrix->rows) * (half ? 2 : 4);
}

static bool overlap(const struct matrix *a, const struct matrix *b, bool half) {
    return (uintptr_t)a->address < (uintptr_t)b->address + bytes_of(b, half) &&
           (uintptr_t)b->address < (uintptr_t)a->address + bytes_of(a, half);
}

static const char *find_fault(const struct product *p) {
    const struct matrix *all[] = {&p->a, &p->b, &p->c};
    for (int i = 0; i < 3; i++) {
        if (all[i]->rows < 1 || all[i]->columns < 1 || all[i]->stride < all[i]->rows)
            return "a size is not positive, or a leading dimension is too small";
        if ((uintptr_t)all[i]->address % 16)
            return "a matrix is not aligned for tensor cores";
    }
    return overlap(&p->c, &p->a, p->half) || overlap(&p->c, &p->b, p->half)
               ? "the output overlaps a factor"
               : NULL;
}

static void note(const struct product *p) {
    const char *path = getenv("GRADD_SIM_CUBLAS_LOG");
    FILE *log = path ? fopen(path, "ae") : NULL;
    if (!log)
        return;
    (void)fprintf(log, "%s %d %d %d\n", p->half ? "bf16" : "fp32", p->c.rows, p->c.columns,
                  p->depth);
    (void)fclose(log);
}

static cublasStatus_t queue(cublasHandle_t handle, struct product p) {
    if (gradd_sim_view((uintptr_t)p.a.address, bytes_of(&p.a, p.half), &p.a.view) != CUDA_SUCCESS ||
        gradd_sim_view((uintptr_t)p.b.address, bytes_of(&p.b, p.half), &p.b.view) != CUDA_SUCCESS)
        return CUBLAS_STATUS_EXECUTION_FAILED;
    struct product *queued = malloc(sizeof *queued);
    if (!queued)
        return CUBLAS_STATUS_ALLOC_FAILED;
    *queued = p;
    const CUdeviceptr out = (uintptr_t)p.c.address;
    if (gradd_sim_queue(handle->stream, (struct guest_kernel){multiply, queued}, out, out,
                        bytes_of(&p.c, p.half)) != CUDA_SUCCESS) {
        free(queued);
        return CUBLAS_STATUS_EXECUTION_FAILED;
    }
    note(&p);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo) {
    OBEY_ORDERS();
    if (!is_usable(handle))
        return refuse(CUBLAS_STATUS_NOT_INITIALIZED, "the handle is not of the current context");
    if (Atype != Ctype || Btype != Ctype || (Ctype != CUDA_R_16BF && Ctype != CUDA_R_32F) ||
        (computeType != CUBLAS_COMPUTE_32F && computeType != CUBLAS_COMPUTE_32F_PEDANTIC) ||
        algo != CUBLAS_GEMM_DEFAULT || transa > CUBLAS_OP_T || transb > CUBLAS_OP_T)
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "these types or options are not simulated");
    const struct product product = {
        matrix_of(A, transa, m, k, lda),
        matrix_of(B, transb, k, n, ldb),
        matrix_of(C, CUBLAS_OP_N, m, n, ldc),
        k,
        Ctype == CUDA_R_16BF,
        *(const float *)alpha,
        *(const float *)beta,
    };
    const char *fault = find_fault(&product);
    return fault ? refuse(CUBLAS_STATUS_INVALID_VALUE, fault) : queue(handle, product);
}
