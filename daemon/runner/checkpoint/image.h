/* Where each byte of a checkpoint's two data files comes from, at one moment. The files make one
 * stream of blocks, in which each starts a block. The record, which ends the second, is left out.
 *
 * An image refers to nothing in the control file, which gradd changes before a command is sent. */
#pragma once

#include "daemon/runner/checkpoint/manifest.h"
#include "daemon/runner/device.h"

#define BLOCK_SIZE MIB

struct image {
    struct device *device;
    struct span files[DATA_FILES]; /* in the stream */
    char *headers[DATA_FILES];
    struct source *sources;
    uint64_t count, room;
};

/* Of the manifest's tensors. Main thread. Free it even after a failure. */
gradd_code image_make(struct image *out, struct device *device, const struct manifest *manifest,
                      gradd_error *error);
void image_free(struct image *image);

/* The blocks up to the end of this file. */
static inline uint64_t image_blocks_through(const struct image *image, enum data_file file) {
    return divide_up(image->files[file].offset + image->files[file].size, BLOCK_SIZE);
}

/* Bytes of one array of the state, wherever they are now. While the main thread does nothing else.
 */
gradd_code image_read_array(struct device *device, uint32_t tensor, enum buffer buffer,
                            struct span bytes, char *out, gradd_error *error);

/* Any thread, but only the main one for a pooled job. Fails only if the GPU has. */
gradd_code image_copy_block(const struct image *image, uint64_t block, char *out,
                            gradd_error *error);
