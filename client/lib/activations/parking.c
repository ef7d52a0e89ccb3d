/* Parcels of bytes in a job's scratch: in pinned memory for a GPU, and in its file for the CPU.
 *
 * A parcel takes any free blocks, next to each other or not, so the scratch never fragments. The
 * file is reached by system calls and not through its mapping: its pages then never count as this
 * process's, and a failing disk is an error instead of SIGBUS. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <xxhash.h>

#include "client/lib/activations/handle.h"
#include "common/text.h"
#include "common/util.h"

#define BLOCK ((uint64_t)GRADD_PARCEL_BLOCK)

/* What is hashed while the copy to or from the file has it in the cache. */
#define PIECE (256 * KIB)

/* Blocks in a row. */
struct run {
    struct lot *lot;
    uint64_t first;
    uint64_t size; /* in bytes; only a parcel's last run ends within a block */
};

struct gradd_parcel {
    gradd_activations *owner;
    gpu_event copied; /* after its latest copy */
    uint64_t checksum;
    size_t count;
    struct run runs[];
};

static gradd_code adopt(gradd_activations *activations, gradd_buffer *buffer, gradd_error *error) {
    struct gpu *gpu = activations->gpu;
    if (!gpu) {
        buffer->fd = fcntl(buffer->fd, F_DUPFD_CLOEXEC, 0);
        if (buffer->fd < 0)
            return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                        "cannot keep the scratch's file open: %m; check `ulimit -n`");
        return GRADD_OK;
    }
    buffer->fd = -1;
    if (!activations->copies) {
        activations->copies = gpu_stream_create(gpu);
        activations->ready = gpu_event_create(gpu, false);
    }
    return gpu_pin(gpu, buffer->data, buffer->size, error);
}

static gradd_code add_lot(gradd_activations *activations, const gradd_buffer *scratch,
                          gradd_error *error) {
    const uint64_t blocks = scratch->size / BLOCK;
    struct lot *lot = calloc(1, sizeof *lot + blocks * sizeof *lot->taken);
    if (!lot)
        return FAIL_NO_MEMORY(error);
    lot->buffer = *scratch;
    lot->blocks = blocks;
    const gradd_code code = adopt(activations, &lot->buffer, error);
    if (code != GRADD_OK) {
        free(lot);
        return code;
    }
    gradd_mapping_retain(scratch->mapping);
    struct lot **last = &activations->lots;
    while (*last)
        last = &(*last)->next;
    *last = lot;
    activations->free_blocks += blocks;
    return GRADD_OK;
}

gradd_code gradd_activations_add_scratch(gradd_activations *activations,
                                         const gradd_buffer *scratch, gradd_error *error) {
    if (!scratch->size || scratch->size % BLOCK || !scratch->data || scratch->fd < 0)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "parking needs a job's mapped scratch, in multiples of %s",
                    text_bytes(BLOCK).text);
    TRY(activations_enter(activations, error));
    const gradd_code code = add_lot(activations, scratch, error);
    TRY(activations_leave(activations, error));
    return code;
}

uint64_t gradd_activations_room(gradd_activations *activations) {
    if (activations_enter(activations, NULL) != GRADD_OK)
        return 0;
    const uint64_t room = activations->free_blocks * BLOCK;
    activations_leave(activations, NULL);
    return room;
}

/* Finds the first free blocks that hold `size` bytes, and counts their runs. `runs` may be null. */
static size_t find_runs(const gradd_activations *activations, uint64_t size, struct run *runs) {
    size_t count = 0;
    for (struct lot *lot = activations->lots; lot && size; lot = lot->next) {
        const bool *const end = lot->taken + lot->blocks;
        const bool *start = lot->taken;
        while (size && (start = memchr(start, false, (size_t)(end - start)))) {
            const uint64_t most = min_u64((uint64_t)(end - start), divide_up(size, BLOCK));
            const bool *stop = memchr(start, true, most);
            const uint64_t blocks = stop ? (uint64_t)(stop - start) : most;
            const uint64_t bytes = min_u64(size, blocks * BLOCK);
            if (runs)
                runs[count] = (struct run){lot, (uint64_t)(start - lot->taken), bytes};
            count++;
            size -= bytes;
            start += blocks;
        }
    }
    return count;
}

static void mark(const gradd_parcel *parcel, bool taken) {
    for (const struct run *run = parcel->runs; run < parcel->runs + parcel->count; run++) {
        const uint64_t blocks = divide_up(run->size, BLOCK);
        memset(run->lot->taken + run->first, taken, blocks);
        parcel->owner->free_blocks += taken ? -blocks : blocks;
    }
}

static gradd_code reserve(gradd_activations *activations, uint64_t size, gradd_parcel **out,
                          gradd_error *error) {
    if (size > activations->free_blocks * BLOCK)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "parking needs %s, and %s of its scratch is free; add more",
                    text_bytes(size).text, text_bytes(activations->free_blocks * BLOCK).text);
    const size_t count = find_runs(activations, size, NULL);
    gradd_parcel *parcel = calloc(1, sizeof *parcel + count * sizeof *parcel->runs);
    if (!parcel)
        return FAIL_NO_MEMORY(error);
    atomic_fetch_add(&activations->references, 1);
    parcel->owner = activations;
    parcel->count = find_runs(activations, size, parcel->runs);
    mark(parcel, true);
    *out = parcel;
    return GRADD_OK;
}

/* The copy follows the work that `stream` has so far, and runs beside its later work. */
static void queue_copy(gradd_parcel *parcel, char *device, gpu_stream stream, bool out) {
    const gradd_activations *owner = parcel->owner;
    if (!parcel->copied)
        parcel->copied = gpu_event_create(owner->gpu, false);
    gpu_event_record(owner->gpu, owner->ready, stream);
    gpu_stream_wait(owner->gpu, owner->copies, owner->ready);
    for (const struct run *run = parcel->runs; run < parcel->runs + parcel->count; run++) {
        char *host = (char *)run->lot->buffer.data + run->first * BLOCK;
        if (out)
            gpu_download(owner->gpu, owner->copies, host, device, run->size);
        else
            gpu_upload(owner->gpu, owner->copies, device, host, run->size);
        device += run->size;
    }
    gpu_event_record(owner->gpu, parcel->copied, owner->copies);
}

static off_t offset_of(const struct run *run) {
    return (off_t)(run->lot->buffer.offset + run->first * BLOCK);
}

/* False, with errno, unless all of it was moved. */
static bool move_piece(int fd, char *data, size_t size, off_t offset, bool out) {
    for (size_t done = 0; done < size;) {
        const off_t at = offset + (off_t)done;
        const ssize_t moved = out ? pwrite(fd, data + done, size - done, at)
                                  : pread(fd, data + done, size - done, at);
        if (moved > 0) {
            done += (size_t)moved;
        } else if (moved == 0 || errno != EINTR) {
            errno = moved == 0 ? ENODATA : errno;
            return false;
        }
    }
    return true;
}

static gradd_code move_through_file(const gradd_parcel *parcel, char *data, bool out,
                                    uint64_t *checksum, gradd_error *error) {
    *checksum = 0;
    for (const struct run *run = parcel->runs; run < parcel->runs + parcel->count; run++) {
        const int fd = run->lot->buffer.fd;
        for (uint64_t done = 0; done < run->size; done += PIECE) {
            const size_t size = min_u64(PIECE, run->size - done);
            if (!move_piece(fd, data, size, offset_of(run) + (off_t)done, out))
                return FAIL(error, GRADD_INTERNAL,
                            "cannot %s parked activations: %m; check the disk level's disk, and "
                            "run the forward pass again",
                            out ? "write" : "read");
            *checksum = XXH3_64bits_withSeed(data, size, *checksum);
            data += size;
        }
        /* The kernel can take clean pages back at once. A write that fails shows when it is read.
         */
        if (out)
            sync_file_range(fd, offset_of(run), (off_t)run->size, SYNC_FILE_RANGE_WRITE);
    }
    return GRADD_OK;
}

gradd_code gradd_activations_park(gradd_activations *activations, const void *data, uint64_t size,
                                  void *stream, gradd_parcel **out, gradd_error *error) {
    if (!data || !size)
        return FAIL(error, GRADD_INVALID_ARGUMENT, "there is nothing to park; give some bytes");
    gradd_parcel *parcel = NULL;
    TRY(activations_enter(activations, error));
    gradd_code code = reserve(activations, size, &parcel, error);
    if (parcel && activations->gpu)
        queue_copy(parcel, (char *)data, stream, true);
    if (activations_leave(activations, error) != GRADD_OK)
        code = GRADD_ABORTED;
    if (parcel && !activations->gpu)
        code = move_through_file(parcel, (char *)data, true, &parcel->checksum, error);
    if (code == GRADD_OK)
        *out = parcel;
    else
        gradd_parcel_free(parcel);
    return code;
}

void gradd_parcel_expect(const gradd_parcel *parcel) {
    for (const struct run *run = parcel->runs; run < parcel->runs + parcel->count; run++) {
        /* The kernel cuts each request down to the device's own read-ahead. */
        for (uint64_t done = 0; !parcel->owner->gpu && done < run->size; done += PIECE)
            posix_fadvise(run->lot->buffer.fd, offset_of(run) + (off_t)done,
                          (off_t)min_u64(PIECE, run->size - done), POSIX_FADV_WILLNEED);
    }
}

gradd_code gradd_parcel_fetch(gradd_parcel *parcel, void *data, void *stream, gradd_error *error) {
    if (parcel->owner->gpu) {
        TRY(activations_enter(parcel->owner, error));
        queue_copy(parcel, data, stream, false);
        return activations_leave(parcel->owner, error);
    }
    uint64_t checksum;
    TRY(move_through_file(parcel, data, false, &checksum, error));
    if (checksum != parcel->checksum)
        return FAIL(error, GRADD_INTERNAL,
                    "parked activations were damaged on disk; check the disk level's disk, drop "
                    "this pass's gradients and run it again");
    return GRADD_OK;
}

gradd_code gradd_parcel_wait(gradd_parcel *parcel, void *stream, gradd_error *error) {
    if (!parcel->owner->gpu)
        return GRADD_OK;
    TRY(activations_enter(parcel->owner, error));
    gpu_stream_wait(parcel->owner->gpu, stream, parcel->copied);
    return activations_leave(parcel->owner, error);
}

void gradd_parcel_free(gradd_parcel *parcel) {
    if (!parcel)
        return;
    gradd_activations *owner = parcel->owner;
    if (activations_enter(owner, NULL) == GRADD_OK) {
        mark(parcel, false);
        if (owner->gpu)
            gpu_event_destroy(owner->gpu, parcel->copied);
        activations_leave(owner, NULL);
    }
    free(parcel);
    gradd_activations_free(owner);
}
