/* The device pools: their accounts, their limits, and where state goes as a GPU fills up.
 *
 * Each of plain_model's segments takes one granule, and so do its weights and its gradients. */
#include <sys/stat.h>

#include "tests/gpu/trainer.h"

enum { SHARED = 2, WHOLE = SHARED + PLAIN_SEGMENTS }; /* granules */

static const gradd_step plain;

static uint64_t in_mb(uint64_t granules) { return granules * granule() / MIB; }

static struct trainer *start(struct plan plan) { return trainer_start_with(plan, plain_model); }

static unsigned resident(const struct trainer *trainer) {
    return (unsigned)(trainer_share(trainer) * PLAIN_SEGMENTS);
}

/* It is the same after each step, so nothing goes to and fro. */
static unsigned resident_after_training(struct trainer *trainer) {
    trainer_train(trainer, 4, plain); /* to measure and move, and again with the trainer's ring */
    const unsigned settled = resident(trainer);
    const uint64_t weights_sent = trainer->facts->weights_sent;
    for (int i = 0; i < 4; i++) {
        trainer_train(trainer, 1, (gradd_step){.overflow = i == 0});
        assert_int_equal(resident(trainer), settled);
    }
    assert_int_equal(trainer->facts->weights_sent, weights_sent);
    return settled;
}

TEST(the_accounts_follow_the_state) {
    node_start((struct node){0});
    assert_string_equal(json_string_value(status_fact("gpu_problem")), "");
    assert_int_equal(level_number(0, "capacity_bytes"), gpu_info(node_gpu(0))->total_bytes);
    struct trainer *trainer = start((struct plan){.arrangement = POOLED});
    const char *name = trainer->name;
    const uint64_t twin = job_bytes(gradd_job_name(trainer->twin), HOST);
    const uint64_t bookkeeping = job_bytes(name, HOST);
    assert_true(bookkeeping < 4 * KIB);
    assert_int_equal(job_bytes(name, 0), SHARED * granule());
    assert_string_equal(job_text(name, "offload_reason"), "");
    for (int i = 0; i < 4; i++) {
        const bool fetched = i % 2;
        if (fetched)
            trainer_check_state(trainer);
        else
            trainer_train(trainer, 1, plain);
        const uint64_t on_host = bookkeeping + (fetched ? 4 * PLAIN_BYTES : 0);
        assert_int_equal(job_bytes(name, 0), (fetched ? SHARED : WHOLE) * granule());
        assert_int_equal(level_number(0, "used_bytes"), (fetched ? SHARED : WHOLE) * granule());
        assert_int_equal(job_bytes(name, HOST), on_host);
        assert_int_equal(level_number(HOST, "used_bytes"), twin + on_host);
    }
    trainer_finish(trainer);
    assert_int_equal(level_number(0, "used_bytes"), 0);
    assert_int_equal(level_number(HOST, "used_bytes"), 0);
}

TEST(pooled_tensors_start_at_zero) {
    static const float zeros[SEGMENT];
    static float found[SEGMENT];
    node_start((struct node){0});
    struct trainer *trainer = trainer_open((struct plan){.arrangement = POOLED});
    must(trainer_ask(trainer, plain_model, true));
    for (int i = 0; i < 2; i++) {
        const gradd_buffer buffer = buffer_of(trainer->job, 1, i ? "weights" : "gradient");
        assert_int_equal((uintptr_t)buffer.device_data % 512, 0);
        ENTER(gpu, 0);
        gpu_download(gpu, trainer->reader, found, buffer.device_data, sizeof found);
        gpu_stream_finish(gpu, trainer->reader);
        assert_memory_equal(found, zeros, sizeof zeros);
    }
}

TEST(memory_goes_back_to_the_driver) {
    enum { CLOSED, REMOVED, FREED, ENDINGS };
    node_start((struct node){0});
    const uint64_t before = free_bytes();
    for (int ending = 0; ending < ENDINGS; ending++) {
        struct trainer *trainer =
            start((struct plan){.arrangement = ending == FREED ? SPLIT : POOLED});
        trainer_train(trainer, 2, plain);
        assert_true(free_bytes() <= before - job_bytes(trainer->name, 0));
        if (ending == CLOSED)
            must(gradd_job_close(trainer->job, &error));
        if (ending == REMOVED)
            must(gradd_remove_job(client, trainer->name, &error));
        if (ending != FREED) { /* only what the trainer maps is left, and its table */
            assert_true(is_free_again(before - (SHARED + 1) * granule()));
            assert_true(trainer_has_same_weights(trainer));
        }
        trainer_free(trainer);
        assert_soon(level_number(0, "used_bytes") == 0);
        assert_true(is_free_again(before));
    }
}

TEST(a_retained_mapping_outlives_its_job) {
    node_start((struct node){0});
    const uint64_t before = free_bytes();
    struct trainer *trainer = start((struct plan){.arrangement = POOLED});
    trainer_declare(trainer, plain_model, true);
    trainer_train(trainer, 1, plain);
    const gradd_buffer weights = buffer_of(trainer->job, 4, "weights");
    const float expected = *(float *)buffer_of(trainer->twin, 4, "weights").data;
    gradd_mapping_retain(weights.mapping);
    trainer_finish(trainer);
    float found = 0;
    {
        ENTER(gpu, 0);
        gpu_download(gpu, NULL, &found, weights.device_data, sizeof found);
        gpu_stream_finish(gpu, NULL);
    }
    assert_true(found == expected);
    gradd_mapping_release(weights.mapping);
    assert_true(is_free_again(before));
}

static uint64_t bytes_in_memory(int fd) {
    struct stat info;
    assert_int_equal(fstat(fd, &info), 0);
    return (uint64_t)info.st_blocks * 512;
}

TEST(host_pages_are_returned_when_state_moves_in) {
    enum { ELEMENTS = 1 << 18, STATE_BYTES = 8 * ELEMENTS };
    static const struct shape model[] = {{.elements = ELEMENTS}, END_OF_MODEL};
    node_start((struct node){0});
    struct trainer *trainer =
        trainer_start_with((struct plan){POOLED, .gpu = "{\"segment_elements\": 131072}"}, model);
    const int fd = buffer_of(trainer->job, 0, "step").fd;
    assert_true(bytes_in_memory(fd) < STATE_BYTES / 4);
    must(gradd_job_fetch_state(trainer->job, &error));
    assert_true(bytes_in_memory(fd) >= STATE_BYTES);
    trainer_train(trainer, 1, plain);
    assert_true(bytes_in_memory(fd) < STATE_BYTES / 4);
    trainer_finish(trainer);
}

TEST(state_beyond_the_capacity_stays_on_the_host) {
    node_start((struct node){.device_mb = in_mb(SHARED + 5), .offload_threshold = 1});
    assert_int_equal(level_number(0, "capacity_bytes"), (SHARED + 5) * granule());
    struct trainer *first = start((struct plan){.arrangement = POOLED});
    assert_int_equal(resident_after_training(first), 5);
    assert_int_equal(level_number(0, "used_bytes"), (SHARED + 5) * granule());

    struct trainer *second = start((struct plan){.arrangement = AUTOMATIC});
    assert_false(second->facts->pooled);
    assert_contains(job_text(second->name, "offload_reason"), "the pool \"vram\" is full");
    trainer_train(second, 1, plain);
    trainer_finish(second);

    trainer_declare(first, plain_model, true); /* its own state makes way */
    trainer_train(first, 1, plain);
    assert_true(trainer_share(first) == 3.0 / (2 * PLAIN_SEGMENTS));
    trainer_finish(first);
}

TEST(a_job_keeps_to_its_own_limit) {
    char gpu[64];
    (void)snprintf(gpu, sizeof gpu, "{\"memory_limit_mb\": %u}", (unsigned)in_mb(SHARED + 3));
    node_start((struct node){0});
    struct trainer *trainer = start((struct plan){POOLED, .gpu = gpu});
    assert_int_equal(resident_after_training(trainer), 3);
    assert_int_equal(job_bytes(trainer->name, 0), (SHARED + 3) * granule());
    trainer_finish(trainer);

    trainer = trainer_open((struct plan){POOLED, .gpu = gpu, .never_offload = true});
    assert_fails(trainer_ask(trainer, plain_model, true), GRADD_RESOURCE_EXHAUSTED,
                 "within gpu.memory_limit_mb");
    assert_int_equal(level_number(0, "used_bytes"), 0);
}

TEST(state_makes_way_for_another_job_and_comes_back) {
    node_start((struct node){.device_mb = 2 * in_mb(WHOLE), .offload_threshold = 0.8});
    struct trainer *first = start((struct plan){.arrangement = POOLED});
    assert_int_equal(resident_after_training(first), PLAIN_SEGMENTS);
    struct trainer *second = start((struct plan){POOLED, .never_offload = true});
    assert_int_equal(resident_after_training(second), PLAIN_SEGMENTS);
    assert_int_equal(resident_after_training(first), 16 - WHOLE - SHARED);
    assert_int_equal(resident_after_training(second), PLAIN_SEGMENTS);
    trainer_finish(second);
    assert_int_equal(resident_after_training(first), PLAIN_SEGMENTS);
    trainer_finish(first);
}

/* The free memory that the default threshold asks for. */
static uint64_t headroom(void) {
    return round_up(gpu_info(node_gpu(0))->total_bytes / 10, granule());
}

TEST(state_makes_way_for_activations_and_comes_back) {
    node_start((struct node){0});
    struct trainer *trainer = start((struct plan){.arrangement = POOLED});
    trainer_train(trainer, 1, plain);
    take_until_free(headroom() - 3 * granule());
    assert_true(resident_after_training(trainer) < PLAIN_SEGMENTS);
    if (is_simulated())
        assert_in_range(free_bytes(), headroom(), headroom() + granule());
    let_go();
    assert_int_equal(resident_after_training(trainer), PLAIN_SEGMENTS);
    trainer_finish(trainer);
}

TEST(state_does_not_take_the_room_of_a_large_ring) {
    static const struct shape model[] = {{.elements = UINT64_C(8) << 15}, END_OF_MODEL};
    node_start((struct node){0});
    struct trainer *trainer = trainer_start_with(
        (struct plan){POOLED, .gpu = "{\"segment_elements\": 32768, \"stream_count\": 16}"}, model);
    trainer_train(trainer, 1, plain);
    take_until_free(headroom() - granule());
    assert_true(resident_after_training(trainer) < PLAIN_SEGMENTS);
    assert_int_equal(trainer->facts->ring_bytes, 8 * MIB);
}

/* It runs no kernel, which is where the runner usually measures. */
TEST(a_skipped_step_moves_no_state_twice) {
    node_start((struct node){0});
    struct trainer *trainer = start((struct plan){.arrangement = POOLED});
    trainer_train(trainer, 1, plain);
    take_until_free(headroom() - 2 * granule());
    trainer_train(trainer, 1, plain);
    must(trainer_step(trainer, (gradd_step){.overflow = true}));
    const unsigned after_move = resident(trainer);
    assert_true(after_move < PLAIN_SEGMENTS);
    must(trainer_step(trainer, (gradd_step){.overflow = true}));
    assert_int_equal(resident(trainer), after_move);
}

TEST(new_state_leaves_room_for_activations) {
    node_start((struct node){0});
    struct trainer *trainer = start((struct plan){.arrangement = POOLED});
    take_until_free(headroom() + 3 * granule());
    assert_true(resident_after_training(trainer) < PLAIN_SEGMENTS);
    trainer_finish(trainer);
}

TEST(state_that_the_host_cannot_take_stays_on_the_gpu) {
    static const struct shape model[] = {{.elements = UINT64_C(14) * SEGMENT}, END_OF_MODEL};
    /* The twin takes all but a little under two segments of it. */
    node_start((struct node){.host_mb = 2, .offload_threshold = 0.001});
    struct trainer *trainer = trainer_start_with((struct plan){.arrangement = POOLED}, model);
    take_all_but(20 * granule());
    trainer_train(trainer, 3, plain);
    assert_true(trainer_share(trainer) >= 13.0 / 14);
    assert_fails(gradd_job_fetch_state(trainer->job, &error), GRADD_RESOURCE_EXHAUSTED,
                 "pool \"ram\"");
    trainer_train(trainer, 1, (gradd_step){.hold_state = true}); /* there is nothing to hold */
}

TEST(the_automatic_balance_leaves_a_slow_gpu) {
    needs_simulator();
    node_start((struct node){.variable = "GRADD_SIM_SLOWDOWN=1e9"});
    struct trainer *trainer = start((struct plan){.arrangement = AUTOMATIC});
    trainer_train(trainer, 1, plain);
    assert_int_equal(resident(trainer), PLAIN_SEGMENTS);
    trainer_train(trainer, 8, plain);
    assert_int_equal(resident_after_training(trainer), 0);
    trainer_finish(trainer);

    trainer = start((struct plan){AUTOMATIC, .never_offload = true});
    trainer_train(trainer, 9, plain);
    assert_int_equal(resident(trainer), PLAIN_SEGMENTS);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(the_accounts_follow_the_state),
        NODE_TEST(pooled_tensors_start_at_zero),
        NODE_TEST(memory_goes_back_to_the_driver),
        NODE_TEST(a_retained_mapping_outlives_its_job),
        NODE_TEST(host_pages_are_returned_when_state_moves_in),
        NODE_TEST(state_beyond_the_capacity_stays_on_the_host),
        NODE_TEST(a_job_keeps_to_its_own_limit),
        NODE_TEST(state_makes_way_for_another_job_and_comes_back),
        NODE_TEST(state_makes_way_for_activations_and_comes_back),
        NODE_TEST(state_does_not_take_the_room_of_a_large_ring),
        NODE_TEST(a_skipped_step_moves_no_state_twice),
        NODE_TEST(new_state_leaves_room_for_activations),
        NODE_TEST(state_that_the_host_cannot_take_stays_on_the_gpu),
        NODE_TEST(the_automatic_balance_leaves_a_slow_gpu),
    };
    return node_main(argc, argv, tests, COUNT_OF(tests));
}
