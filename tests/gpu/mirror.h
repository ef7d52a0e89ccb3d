/* Copies of host buffers on a GPU, with guard bytes around each. A test runs a kernel on the
 * copies, does the same work on the originals, and calls mirror_check(). */
#pragma once

#include <stdio.h>
#include <string.h>

#include "common/util.h"
#include "gpu/gpu.h"
#include "tests/c/kernels/testing.h"

enum { MIRROR_BYTES = 32 << 20, MIRROR_BUFFERS = 1 << 13, MIRROR_GUARD = 48 };

struct mirror {
    struct gpu *gpu;
    gpu_stream stream;
    struct gpu_table memory;
    size_t used, count;
    struct mirrored {
        const unsigned char *original;
        size_t offset, size;
        char label[200];
    } buffers[MIRROR_BUFFERS];
};

/* Guards are NaN in every format, so reading one shows. They vary, so copying one shows too. */
static inline unsigned char mirror_guard(size_t offset) {
    return offset % 2 ? 0xff : 0x81 + offset / 2 % 127;
}

static inline void mirror_clear(struct mirror *m) { m->used = m->count = 0; }

static inline void mirror_guard_up_to(struct mirror *m, size_t end) {
    for (; m->used < end; m->used++)
        ((unsigned char *)m->memory.host)[m->used] = mirror_guard(m->used);
}

/* The device address of a copy that starts `skew` bytes after a multiple of 16; null for null. */
static inline void *mirror_add(struct mirror *m, const void *original, size_t size, size_t skew,
                               const char *name, const char *context) {
    if (!original)
        return NULL;
    const size_t offset = round_up(m->used + MIRROR_GUARD, 16) + skew;
    assert_true(m->count < MIRROR_BUFFERS && offset + size + MIRROR_GUARD <= MIRROR_BYTES);
    struct mirrored *buffer = &m->buffers[m->count++];
    *buffer = (struct mirrored){.original = original, .offset = offset, .size = size};
    (void)snprintf(buffer->label, sizeof buffer->label, "%s of %s", name, context);
    mirror_guard_up_to(m, offset);
    memcpy(m->memory.host + offset, original, size);
    m->used += size;
    return m->memory.device.base + offset;
}

static inline void mirror_upload(struct mirror *m) {
    mirror_guard_up_to(m, m->used + MIRROR_GUARD);
    gpu_upload(m->gpu, m->stream, m->memory.device.base, m->memory.host, m->used);
}

static inline void mirror_check_guard(const struct mirror *m, size_t begin, size_t end,
                                      const char *side, const struct mirrored *buffer) {
    for (size_t i = begin; i < end; i++)
        if ((unsigned char)m->memory.host[i] != mirror_guard(i))
            fail_msg("a byte was written %s %s", side, buffer->label);
}

/* Every copy must equal its original, and every guard be whole. */
static inline void mirror_check(struct mirror *m) {
    gpu_download(m->gpu, m->stream, m->memory.host, m->memory.device.base, m->used);
    gpu_stream_finish(m->gpu, m->stream);
    gradd_error error;
    if (gpu_check(m->gpu, &error) != GRADD_OK)
        fail_msg("%s", error.message);
    for (size_t b = 0; b < m->count; b++) {
        const struct mirrored *buffer = &m->buffers[b];
        const unsigned char *copy = (unsigned char *)m->memory.host + buffer->offset;
        for (size_t i = 0; i < buffer->size; i++)
            if (copy[i] != buffer->original[i])
                fail_msg("byte %zu is %02x, not %02x, in %s", i, copy[i], buffer->original[i],
                         buffer->label);
        const size_t end = buffer->offset + buffer->size;
        mirror_check_guard(m, end, end + MIRROR_GUARD, "after", buffer);
        mirror_check_guard(m, buffer->offset - MIRROR_GUARD, buffer->offset, "before", buffer);
    }
}

/* CMocka's group fixtures: a test's `*state` is the mirror, on GPU 0. */
static inline int mirror_open(void **state) {
    static struct mirror m;
    gradd_error error;
    if (gpu_open(0, &m.gpu, &error) == GRADD_OK) {
        gpu_enter(m.gpu);
        m.stream = gpu_stream_create(m.gpu);
        *state = &m;
        if (gpu_table_reserve(m.gpu, &m.memory, MIRROR_BYTES, &error) == GRADD_OK)
            return 0;
    }
    print_error("%s\n", error.message);
    return -1;
}

static inline int mirror_close(void **state) {
    struct mirror *m = *state;
    if (!m)
        return 0;
    gpu_table_free(m->gpu, &m->memory);
    gpu_stream_destroy(m->gpu, m->stream);
    gpu_leave(m->gpu);
    gpu_release(m->gpu);
    return 0;
}
