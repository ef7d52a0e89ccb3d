#include "client/lib/mapping.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>

static void unmap(const gradd_mapping *mapping) {
    if (!mapping->gpu) {
        munmap(mapping->base, mapping->span.size);
    } else if (!forks_in_child()) { /* CUDA does not survive a fork */
        const uint64_t size = round_up(mapping->span.size, gpu_info(mapping->gpu)->granule);
        gpu_enter(mapping->gpu);
        gpu_block_free(mapping->gpu, &(struct gpu_block){mapping->base, size});
        gpu_leave(mapping->gpu);
        gpu_release(mapping->gpu);
    }
}

static gradd_code keep(const gradd_mapping *mapping, gradd_mapping **out, gradd_error *error) {
    *out = malloc(sizeof **out);
    if (!*out) {
        unmap(mapping);
        return FAIL_NO_MEMORY(error);
    }
    **out = (gradd_mapping){1, mapping->base, mapping->span, .gpu = mapping->gpu};
    return GRADD_OK;
}

gradd_code mapping_of_file(int fd, struct span span, gradd_mapping **out, gradd_error *error) {
    void *base;
    TRY(region_map(fd, span, &base, error));
    TRY(keep(&(gradd_mapping){.base = base, .span = span}, out, error));
    (*out)->guard = (struct guarded_memory){.base = base, .span = span, .fd = fd};
    forks_guard_memory(&(*out)->guard);
    return GRADD_OK;
}

void mapping_leave(gradd_mapping *mapping, bool guard) {
    forks_forget_memory(&mapping->guard);
    mapping->owns_fd = guard && mapping->references > 1 && !forks_in_child() &&
                       (mapping->guard.fd = fcntl(mapping->guard.fd, F_DUPFD_CLOEXEC, 0)) >= 0;
    if (mapping->owns_fd)
        forks_guard_memory(&mapping->guard);
    gradd_mapping_release(mapping);
}

gradd_code mapping_of_copy(int fd, uint64_t size, gradd_mapping **out, gradd_error *error) {
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    if (base == MAP_FAILED)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "cannot map the job's memory: %m; see `ulimit -v` and vm.max_map_count");
    return keep(&(gradd_mapping){.base = base, .span = {0, size}}, out, error);
}

gradd_code mapping_of_block(struct gpu *gpu, int fd, struct span span, gradd_mapping **out,
                            gradd_error *error) {
    struct gpu_block block;
    TRY(gpu_block_import(gpu, fd, span.size, &block, error));
    gpu_retain(gpu);
    return keep(&(gradd_mapping){.base = block.base, .span = span, .gpu = gpu}, out, error);
}

void gradd_mapping_retain(gradd_mapping *mapping) {
    if (mapping)
        atomic_fetch_add(&mapping->references, 1);
}

void gradd_mapping_release(gradd_mapping *mapping) {
    if (mapping && atomic_fetch_sub(&mapping->references, 1) == 1) {
        if (mapping->owns_fd) {
            forks_forget_memory(&mapping->guard);
            close(mapping->guard.fd);
        }
        unmap(mapping);
        free(mapping);
    }
}
