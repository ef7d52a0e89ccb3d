/* Parking a GPU's bytes in the daemon's host pool, beside a stream that keeps overwriting them. */
#include "common/util.h"
#include "tests/gpu/node.h"

#define BLOCK ((uint64_t)GRADD_PARCEL_BLOCK)

struct garage {
    struct gpu *gpu;
    gpu_stream stream;
    struct gpu_table memory;
    gradd_job *job;
    gradd_activations *activations;
};

/* With two lots, of 4 and 5 blocks. */
static struct garage garage_open(void) {
    struct garage g = {0};
    node_start((struct node){.host_mb = 64});
    must(gradd_job_open(client, &(gradd_job_options){.rule = "sgd"}, &g.job, &error));
    must(gradd_activations_open(0, &g.activations, &error));
    for (uint64_t blocks = 4; blocks <= 5; blocks++) {
        gradd_buffer scratch;
        must(gradd_job_scratch(g.job, GRADD_SCRATCH_HOST, blocks * BLOCK, &scratch, &error));
        scratch.size = blocks * BLOCK;
        must(gradd_activations_add_scratch(g.activations, &scratch, &error));
    }
    must(gpu_open(0, &g.gpu, &error));
    gpu_enter(g.gpu);
    g.stream = gpu_stream_create(g.gpu);
    must(gpu_table_reserve(g.gpu, &g.memory, 16 * BLOCK, &error));
    return g;
}

static void garage_close(struct garage *g) {
    gradd_activations_free(g->activations);
    gpu_table_free(g->gpu, &g->memory);
    gpu_stream_destroy(g->gpu, g->stream);
    gpu_leave(g->gpu);
    gpu_release(g->gpu);
    gradd_job_free(g->job);
}

/* Each half block gets a value of its own, so that a run in the wrong place shows. */
static uint32_t value_at(uint32_t first, uint64_t offset) {
    const uint64_t half_blocks = offset / (BLOCK / 2);
    return first + (uint32_t)half_blocks;
}

static gradd_parcel *park(struct garage *g, uint32_t first, uint64_t size) {
    char *device = g->memory.device.base;
    for (uint64_t at = 0; at < size; at += BLOCK / 2)
        gpu_fill(g->gpu, g->stream, device + at, value_at(first, at), BLOCK / 2);
    gradd_parcel *parcel;
    must(gradd_activations_park(g->activations, device, size, g->stream, &parcel, &error));
    must(gradd_parcel_wait(parcel, g->stream, &error));
    return parcel;
}

static void check(struct garage *g, gradd_parcel *parcel, uint32_t first, uint64_t size) {
    gpu_fill(g->gpu, g->stream, g->memory.device.base, UINT32_MAX, g->memory.size);
    must(gradd_parcel_fetch(parcel, g->memory.device.base, g->stream, &error));
    must(gradd_parcel_wait(parcel, g->stream, &error));
    gpu_download(g->gpu, g->stream, g->memory.host, g->memory.device.base, g->memory.size);
    gpu_stream_finish(g->gpu, g->stream);
    must(gpu_check(g->gpu, &error));
    for (uint64_t at = 0; at < g->memory.size; at += sizeof(uint32_t)) {
        const uint32_t found = *(uint32_t *)(g->memory.host + at);
        if (found != (at < size ? value_at(first, at) : UINT32_MAX))
            fail_msg("byte %zu of %zu has %u", (size_t)at, (size_t)size, found);
    }
}

TEST(a_parcel_takes_any_free_blocks_and_comes_back_whole) {
    struct garage g = garage_open();
    gradd_parcel *first = park(&g, 100, BLOCK + 4);
    gradd_parcel *second = park(&g, 200, BLOCK);
    gradd_parcel_free(first); /* its copy may not even have begun */
    assert_int_equal(gradd_activations_room(g.activations), 8 * BLOCK);
    gradd_parcel *third = park(&g, 300, 8 * BLOCK - 12);
    assert_fails(
        gradd_activations_park(g.activations, g.memory.device.base, 4, g.stream, &first, &error),
        GRADD_RESOURCE_EXHAUSTED, "add more");
    check(&g, third, 300, 8 * BLOCK - 12);
    check(&g, second, 200, BLOCK);
    check(&g, third, 300, 8 * BLOCK - 12);
    gradd_parcel_free(second);
    gradd_parcel_free(third);
    assert_int_equal(gradd_activations_room(g.activations), 9 * BLOCK);
    garage_close(&g);
}

TEST(a_parcel_outlives_its_handle) {
    struct garage g = garage_open();
    gradd_parcel *parcel = park(&g, 100, 6 * BLOCK);
    gradd_activations_free(g.activations);
    g.activations = NULL;
    check(&g, parcel, 100, 6 * BLOCK);
    gradd_parcel_free(parcel);
    garage_close(&g);
}

TEST(bad_requests_are_refused_and_harm_nothing) {
    struct garage g = garage_open();
    char *device = g.memory.device.base;
    uint32_t *refused = (uint32_t *)(device + 2 * BLOCK);
    const gradd_coding good = {device, device + BLOCK, 1000, GRADD_FLOAT32, 4, .refused = refused};
    gradd_coding bad[] = {good, good, good, good, good, good};
    bad[0].bits = 3;
    bad[1].count = 0;
    bad[2].dtype = GRADD_FLOAT64;
    bad[3].values = device + 4;
    bad[4].widest = -1;
    bad[5].refused = NULL;
    const char *words[] = {"8, 4 or 2", "from 1 to", "only float32", "of 16", "widest", "refused"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(gradd_activations_encode(g.activations, &bad[i], &error),
                     GRADD_INVALID_ARGUMENT, words[i]);
    assert_fails(gradd_activations_add_scratch(g.activations, &(gradd_buffer){.size = 5}, &error),
                 GRADD_INVALID_ARGUMENT, "multiples of");
    assert_fails(gradd_activations_open(99, &(gradd_activations *){0}, &error), GRADD_UNIMPLEMENTED,
                 "no GPU 99");
    gradd_parcel *parcel = park(&g, 100, BLOCK);
    check(&g, parcel, 100, BLOCK);
    gradd_parcel_free(parcel);
    garage_close(&g);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(a_parcel_takes_any_free_blocks_and_comes_back_whole),
        NODE_TEST(a_parcel_outlives_its_handle),
        NODE_TEST(bad_requests_are_refused_and_harm_nothing),
    };
    return node_main(argc, argv, tests, COUNT_OF(tests));
}
