/* The memory roof: how fast this machine moves a step's bytes with next to no arithmetic.
 * roof.py loads it. */
#include <pthread.h>
#include <stddef.h>

enum { MAX_THREADS = 1024, LANES = 16, LINE = LANES * sizeof(float) };

typedef float line __attribute__((vector_size(LINE)));

#if defined(__x86_64__)
#define WIDEST __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST
#endif

struct share {
    line *memory;
    size_t stride; /* between the four arrays */
    size_t begin, end;
    int update;
    size_t ahead;
};

/* Reads all four arrays and, like AdamW, writes three of them. */
WIDEST static void update(struct share share) {
    line *a = share.memory;
    line *b = a + share.stride;
    line *c = b + share.stride;
    const line *d = c + share.stride;
    for (size_t i = share.begin; i < share.end; i++) {
        for (size_t k = 0; share.ahead && k < 4; k++)
            __builtin_prefetch(a + k * share.stride + i + share.ahead);
        const line x = a[i] + d[i];
        const line y = b[i] + d[i];
        const line z = c[i] + d[i];
        a[i] = x;
        b[i] = y;
        c[i] = z;
    }
}

/* Reads all four arrays. */
WIDEST static void inspect(struct share share) {
    line *a = share.memory;
    line sum = {0};
    for (size_t i = share.begin; i < share.end; i++) {
        for (size_t k = 0; share.ahead && k < 4; k++)
            __builtin_prefetch(a + k * share.stride + i + share.ahead);
        sum += (a[i] + a[i + share.stride]) + (a[i + 2 * share.stride] + a[i + 3 * share.stride]);
    }
    a[share.begin] = sum;
}

static void *work(void *argument) {
    const struct share *share = argument;
    (share->update ? update : inspect)(*share);
    return NULL;
}

/* One pass over four arrays of `lines` cache lines, `stride` lines apart, prefetching `ahead` lines
 * (0 for not at all). Returns 0 on success. */
int roof_pass(void *memory, size_t lines, size_t stride, int updating, size_t ahead,
              size_t threads);

int roof_pass(void *memory, size_t lines, size_t stride, int updating, size_t ahead,
              size_t threads) {
    static struct share shares[MAX_THREADS];
    static pthread_t ids[MAX_THREADS];
    if (threads == 0 || threads > MAX_THREADS)
        return -1;
    for (size_t t = 0; t < threads; t++)
        shares[t] = (struct share){memory,   stride, lines * t / threads, lines * (t + 1) / threads,
                                   updating, ahead};
    size_t started = 1;
    while (started < threads && pthread_create(&ids[started], NULL, work, &shares[started]) == 0)
        started++;
    work(&shares[0]);
    for (size_t t = 1; t < started; t++)
        pthread_join(ids[t], NULL);
    return started == threads ? 0 : -1;
}
