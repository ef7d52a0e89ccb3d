/* The simulated NCCL shows the mistakes that it is there to show. Both ranks are in this process.
 */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "common/util.h"
#include "gpu/communicator.h"

enum { RANKS = 2, COUNT = 5, POLLS = 50 };

static struct rank {
    struct gpu *gpu;
    gpu_stream stream;
    gpu_event done;
    struct gpu_table table;
    communicator comm;
} ranks[RANKS];

static gradd_error error;

static void leave(struct rank *const *rank) { gpu_leave((*rank)->gpu); }

#define ENTER(name, index)                                                                         \
    struct rank *const name __attribute__((cleanup(leave))) = &ranks[index];                       \
    gpu_enter((name)->gpu)

static int open_gpus(void **state) {
    (void)state;
    assert_int_equal(communicators_load("", &(int){0}, &error), GRADD_OK);
    for (int i = 0; i < RANKS; i++) {
        assert_int_equal(gpu_open(i, &ranks[i].gpu, &error), GRADD_OK);
        ENTER(own, i);
        own->stream = gpu_stream_create(own->gpu);
        own->done = gpu_event_create(own->gpu, false);
        assert_int_equal(gpu_table_reserve(own->gpu, &own->table, 64, &error), GRADD_OK);
    }
    return 0;
}

static int abort_all(void **state) {
    (void)state;
    for (int i = 0; i < RANKS; i++) {
        ENTER(own, i);
        communicator_abort(own->comm);
        own->comm = NULL;
        gpu_stream_finish(own->gpu, own->stream);
    }
    return 0;
}

static void open_rank(const struct communicator_id *id, int rank, int gpu) {
    ENTER(own, gpu);
    assert_int_equal(communicator_open(id, rank, RANKS, &ranks[rank].comm, &error), GRADD_OK);
}

/* False if it fails, too. */
static bool gets_ready(int rank) {
    ENTER(own, rank);
    bool ready = false;
    for (int i = 0; i < POLLS && !ready; i++)
        if (communicator_poll(own->comm, &ready, &error) != GRADD_OK)
            break;
    return ready;
}

static int connect_all(void **state) {
    (void)state;
    struct communicator_id id;
    assert_int_equal(communicator_make_id(&id, &error), GRADD_OK);
    open_rank(&id, 0, 0);
    assert_false(gets_ready(0));
    open_rank(&id, 1, 1);
    assert_true(gets_ready(1) && gets_ready(0));
    return 0;
}

static float *values_of(int rank) { return (float *)ranks[rank].table.host; }

static gradd_code start(int rank, enum collective_kind collective) {
    ENTER(own, rank);
    for (int i = 0; i < COUNT; i++)
        values_of(rank)[i] = (float)(i + 10 * rank);
    char *device = own->table.device.base;
    gpu_upload(own->gpu, own->stream, device, own->table.host, COUNT * sizeof(float));
    return communicator_queue(own->comm,
                              (struct collective){collective, device, COUNT * sizeof(float), 0},
                              own->stream, &error);
}

static void fetch(int rank) {
    ENTER(own, rank);
    gpu_download(own->gpu, own->stream, own->table.host, own->table.device.base,
                 COUNT * sizeof(float));
    gpu_event_record(own->gpu, own->done, own->stream);
}

static bool ends(int rank) {
    ENTER(own, rank);
    for (int i = 0; i < POLLS; i++)
        if (gpu_event_done(own->gpu, own->done))
            return true;
    return false;
}

static void run(int rank, enum collective_kind collective) {
    assert_int_equal(start(rank, collective), GRADD_OK);
    assert_true(gets_ready(rank));
    fetch(rank);
}

static void each_collective_waits_for_every_rank(void **state) {
    (void)state;
    const float last[][RANKS] = {[COLLECTIVE_ALL_REDUCE] = {18, 18},
                                 [COLLECTIVE_REDUCE] = {18, 14},
                                 [COLLECTIVE_BROADCAST] = {4, 4}};
    for (enum collective_kind collective = 0; collective < COUNT_OF(last); collective++) {
        run(0, collective);
        assert_false(ends(0));
        run(1, collective);
        assert_true(values_of(1)[COUNT - 1] == 14);
        assert_true(ends(1) && ends(0));
        for (int rank = 0; rank < RANKS; rank++)
            assert_true(values_of(rank)[COUNT - 1] == last[collective][rank]);
    }
}

static void a_call_in_progress_is_not_on_its_stream(void **state) {
    (void)state;
    assert_int_equal(start(1, COLLECTIVE_ALL_REDUCE), GRADD_OK);
    fetch(1);
    assert_true(ends(1));
    assert_true(values_of(1)[0] == 10);
    assert_int_equal(start(1, COLLECTIVE_ALL_REDUCE), GRADD_PEER_LOST);
    assert_non_null(strstr(error.message, "last operation"));
}

static void only_an_abort_ends_the_wait_for_a_lost_rank(void **state) {
    run(0, COLLECTIVE_ALL_REDUCE);
    communicator_abort(ranks[1].comm);
    ranks[1].comm = NULL;
    assert_false(ends(0));
    assert_true(gets_ready(0));
    abort_all(state);
    assert_true(isnan(values_of(0)[0]));
}

/* Its first value goes to the other rank's last. */
static void trade(int rank, bool sends, bool receives) {
    {
        ENTER(own, rank);
        float *device = (float *)own->table.device.base;
        const struct transfer both[] = {{true, 1 - rank, device, sizeof *device},
                                        {false, 1 - rank, device + COUNT - 1, sizeof *device}};
        values_of(rank)[0] = (float)(rank + 7);
        gpu_upload(own->gpu, own->stream, device, own->table.host, sizeof *device);
        assert_int_equal(
            communicator_swap(own->comm, both + !sends, sends + receives, own->stream, &error),
            GRADD_OK);
    }
    assert_true(gets_ready(rank));
}

static void sends_pass_each_other_only_within_a_group(void **state) {
    (void)state;
    trade(0, true, true);
    fetch(0);
    assert_false(ends(0));
    trade(1, true, true);
    fetch(1);
    assert_false(ends(1));
    assert_true(ends(0) && ends(1));
    assert_true(values_of(0)[COUNT - 1] == 8 && values_of(1)[COUNT - 1] == 7);
    for (int rank = 0; rank < RANKS; rank++) {
        trade(rank, true, false);
        trade(rank, false, true);
        fetch(rank);
    }
    assert_false(ends(0) || ends(1) || ends(0));
}

static void two_ranks_on_one_gpu_are_refused(void **state) {
    (void)state;
    struct communicator_id id;
    assert_int_equal(communicator_make_id(&id, &error), GRADD_OK);
    open_rank(&id, 0, 0);
    open_rank(&id, 1, 0);
    assert_false(gets_ready(0) || gets_ready(1));
    assert_non_null(strstr(error.message, "two ranks are on one GPU"));
}

/* The last test, since the error is sticky. */
static void host_memory_is_refused(void **state) {
    (void)state;
    float values[COUNT];
    {
        ENTER(own, 0);
        communicator_queue(own->comm,
                           (struct collective){COLLECTIVE_ALL_REDUCE, values, sizeof values, 0},
                           own->stream, &error);
    }
    assert_false(gets_ready(0));
    assert_non_null(strstr(error.message, "not the device's"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(each_collective_waits_for_every_rank, connect_all,
                                        abort_all),
        cmocka_unit_test_setup_teardown(a_call_in_progress_is_not_on_its_stream, connect_all,
                                        abort_all),
        cmocka_unit_test_setup_teardown(only_an_abort_ends_the_wait_for_a_lost_rank, connect_all,
                                        abort_all),
        cmocka_unit_test_setup_teardown(sends_pass_each_other_only_within_a_group, connect_all,
                                        abort_all),
        cmocka_unit_test_teardown(two_ranks_on_one_gpu_are_refused, abort_all),
        cmocka_unit_test_setup_teardown(host_memory_is_refused, connect_all, abort_all),
    };
    return cmocka_run_group_tests(tests, open_gpus, NULL);
}
