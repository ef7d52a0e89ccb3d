/* A step is applied exactly once, whenever its runner or its daemon is killed: every job here must
 * end with the bits of one that was left in peace. argv[1] is gradd, with crash points. */
#include <fcntl.h>
#include <gradd.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "common/job_memory.h"
#include "tests/c/kernels/random.h"
#include "tests/c/testing.h"

static gradd_error error;

#define must(call)                                                                                 \
    do {                                                                                           \
        if ((call) != GRADD_OK)                                                                    \
            fail_msg("%s", error.message);                                                         \
    } while (0)

/* ---- The daemons ---- */

static char *gradd_path;
static char directory[] = "/tmp/gradd-test-XXXXXX";
static char socket_path[64], crash_path[64], log_path[64];
static _Atomic pid_t daemon_pid;
static gradd_client *client;

/* Each has other threads and another instruction set than the last. */
static void spawn_daemon(void) {
    static char *const threads[] = {"2", "1", "5", "3"};
    static const char *const isas[] = {"avx512", "scalar", "avx2"};
    static unsigned spawned;
    spawned++;
    assert_int_equal(setenv("GRADD_ISA", isas[spawned % COUNT_OF(isas)], true), 0);
    /* --idle-exit: it must not outlive a test that crashes. */
    char *arguments[] = {gradd_path,
                         "--socket",
                         socket_path,
                         "--idle-exit",
                         "60",
                         "--threads",
                         threads[spawned % COUNT_OF(threads)],
                         NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log_path,
                                     O_WRONLY | O_CREAT | O_APPEND, 0600);
    pid_t pid;
    assert_int_equal(posix_spawn(&pid, gradd_path, &actions, NULL, arguments, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    daemon_pid = pid;
}

/* libgradd asks only once a second, so this is patient with a daemon that is still dying. */
static void revive(void *context) {
    (void)context;
    for (int tries = 0; tries < 200; tries++, usleep(1000)) {
        if (waitpid(daemon_pid, NULL, WNOHANG) == daemon_pid) {
            spawn_daemon();
            return;
        }
    }
}

static int start_daemon(void **state) {
    (void)state;
    spawn_daemon();
    for (int tries = 0; gradd_connect(socket_path, &client, NULL) != GRADD_OK; tries++)
        if (tries == 3000 || usleep(10000) != 0)
            return -1;
    gradd_set_reviver(client, revive, NULL);
    return 0;
}

/* A runner that a sanitizer stops is replaced like any other, so only the log would tell. */
static bool log_is_clean(void) {
    FILE *log = fopen(log_path, "re");
    bool clean = log != NULL;
    for (char line[2048]; log && fgets(line, sizeof line, log);) {
        clean &= !strstr(line, "Sanitizer:") && !strstr(line, "runtime error:") &&
                 !strstr(line, "Illegal instruction");
        if (!clean)
            print_error("%s", line);
    }
    return log && fclose(log) == 0 && unlink(log_path) == 0 && clean;
}

static int stop_daemon(void **state) {
    (void)state;
    gradd_disconnect(client);
    unlink(crash_path);
    int status;
    const bool stopped = kill(daemon_pid, SIGTERM) == 0 && waitpid(daemon_pid, &status, 0) > 0;
    return !(log_is_clean() && stopped && status == 0);
}

/* ---- The training ---- */

/* Of these two, the first is more than a claim. Both end in tails. */
static const uint64_t small_model[] = {270001, 4099, 7, 1000};
static const uint64_t large_model[] = {1200003, 700001, 7, 300005};
static const gradd_dtype dtypes[] = {GRADD_FLOAT32, GRADD_BFLOAT16, GRADD_FLOAT32, GRADD_FLOAT16};
enum { TENSORS = COUNT_OF(dtypes), BFLOAT16_TENSOR = 1, RARE_TENSOR = 2 };

/* The steps of three windows. A window's second step adds in place, and its third updates. */
enum { WINDOW = 3, ADDING = 1, UPDATING = 2, SKIPPING = 5, RELOADING = 8, STEPS = 9 };

static gradd_job *open_job(void) {
    const gradd_job_options options = {
        "adamw",
        .config = "{\"memory\": {\"gradient_accumulation\": {\"accumulation_steps\": 3}},"
                  " \"precision\": {\"loss_scale\": \"dynamic\"},"
                  " \"fault_tolerance\": {\"max_retries\": 100}}",
    };
    gradd_job *job;
    must(gradd_job_open(client, &options, &job, &error));
    return job;
}

static void declare(gradd_job *job, const uint64_t *model, uint32_t tensor) {
    const gradd_tensor spec = {.shape = &model[tensor], .dimensions = 1, .dtype = dtypes[tensor]};
    must(gradd_job_declare(job, &spec, 1, &error));
}

static gradd_buffer buffer_of(const gradd_job *job, uint32_t tensor, const char *name) {
    gradd_buffer buffer;
    must(gradd_job_buffer(job, tensor, name, &buffer, &error));
    return buffer;
}

/* With a prime period, so that no shift by runs or chunks goes unseen. */
static void randomise(gradd_job *job, uint32_t tensor, const char *name, uint64_t seed) {
    const gradd_buffer buffer = buffer_of(job, tensor, name);
    const enum dtype dtype = buffer.dtype == GRADD_FLOAT32    ? DTYPE_F32
                             : buffer.dtype == GRADD_BFLOAT16 ? DTYPE_BF16
                                                              : DTYPE_F16;
    const uint64_t period = min_u64(1009 * dtype_size(dtype), buffer.size);
    random_fill(&seed, MIX_ORDINARY, dtype, buffer.data, period / dtype_size(dtype));
    for (uint64_t i = period; i < buffer.size; i += period)
        memcpy((char *)buffer.data + i, buffer.data, min_u64(period, buffer.size - i));
}

static gradd_job *start_job(const uint64_t *model) {
    gradd_job *job = open_job();
    for (uint32_t i = 0; i < TENSORS; i++) {
        declare(job, model, i);
        randomise(job, i, "weights", i);
    }
    return job;
}

static void backward(gradd_job *job, unsigned step) {
    must(gradd_job_set(job, 0, "lr", 0.01 / (step + 1), &error));
    for (uint32_t i = 0; i < TENSORS; i++)
        randomise(job, i, "gradient", 100 + step * TENSORS + i);
    if (step == SKIPPING)
        *(float *)buffer_of(job, 0, "gradient").data = INFINITY;
    if (step == RELOADING) {
        randomise(job, BFLOAT16_TENSOR, "weights", step);
        must(gradd_job_reloaded(job, BFLOAT16_TENSOR, &error));
    }
}

/* RARE_TENSOR has a gradient only at the start of a window. */
static gradd_code take_step(gradd_job *job, unsigned step) {
    static const uint32_t ready[] = {0, 1, 3, RARE_TENSOR};
    const gradd_step options = {ready, step % WINDOW ? TENSORS - 1 : TENSORS, .max_grad_norm = 0.01,
                                .record = &step, .record_size = sizeof step};
    return gradd_job_step(job, &options, &error);
}

static void assert_same(const gradd_job *job, const gradd_job *twin) {
    static const char *const names[] = {"weights",    "master", "master_remainder", "exp_avg",
                                        "exp_avg_sq", "step",   "accumulator",      "accumulated"};
    for (uint32_t i = 0; i < TENSORS; i++) {
        unsigned found = 0;
        for (size_t n = 0; n < COUNT_OF(names); n++) {
            gradd_buffer right;
            if (gradd_job_buffer(twin, i, names[n], &right, NULL) != GRADD_OK)
                continue;
            found++;
            if (memcmp(buffer_of(job, i, names[n]).data, right.data, right.size) != 0)
                fail_msg("the %s of tensor %u differs", names[n], i);
        }
        assert_int_equal(found, COUNT_OF(names) - (dtypes[i] == GRADD_FLOAT32 ? 2 : 1));
    }
    const gradd_progress *a = gradd_job_progress(job);
    const gradd_progress *b = gradd_job_progress(twin);
    assert_int_equal(a->completed_steps, b->completed_steps);
    assert_int_equal(a->completed_updates, b->completed_updates);
    assert_int_equal(a->good_updates, b->good_updates);
    assert_int_equal(a->accumulated_steps, b->accumulated_steps);
    assert_true(a->loss_scale == b->loss_scale && a->updated == b->updated &&
                a->skipped == b->skipped && a->inspected == b->inspected);
    assert_memory_equal(&a->grad_norm, &b->grad_norm, sizeof a->grad_norm);
    uint64_t size;
    const void *record = gradd_job_record(twin, &size);
    assert_memory_equal(gradd_job_record(job, &size), record, sizeof(unsigned));
}

/* The twin goes first, and is idle whenever something dies. */
static void prepare_step(gradd_job *job, gradd_job *twin, unsigned step) {
    backward(twin, step);
    must(take_step(twin, step));
    backward(job, step);
}

static void finish(gradd_job *job, gradd_job *twin) {
    must(gradd_job_close(job, &error));
    must(gradd_job_close(twin, &error));
    gradd_job_free(job);
    gradd_job_free(twin);
}

/* ---- Crashes at chosen points ---- */

static bool arm(const char *point, unsigned passes) {
    AUTO_CLOSE const int fd = open(crash_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return dprintf(fd, "%s %u", point, passes) > 0;
}

static bool is_armed(void) { return access(crash_path, F_OK) == 0; }

static void needs_crash_points(void) {
#ifndef GRADD_CRASH_POINTS
    skip();
#endif
}

#define AT(step) (1U << (step))
enum { EACH_KIND = AT(ADDING) | AT(UPDATING) | AT(SKIPPING) | AT(RELOADING) };

static void crash_at(const char *point, unsigned passes, unsigned steps) {
    gradd_job *job = start_job(small_model);
    gradd_job *twin = start_job(small_model);
    for (unsigned step = 0; step < STEPS; step++) {
        prepare_step(job, twin, step);
        assert_true(!(steps & AT(step)) || arm(point, passes));
        must(take_step(job, step));
        if (is_armed())
            fail_msg("step %u did not pass \"%s\"", step, point);
        assert_same(job, twin);
    }
    assert_int_equal(gradd_job_progress(job)->completed_updates, 2);
    finish(job, twin);
}

TEST(the_runner_dies_at_each_point_of_the_commit) {
    needs_crash_points();
    crash_at("inspecting", 1, EACH_KIND & ~AT(ADDING));
    crash_at("decided", 0, EACH_KIND);
    crash_at("committed", 0, EACH_KIND);
    crash_at("applying", 2, EACH_KIND & ~AT(SKIPPING));
    crash_at("applied", 0, EACH_KIND);
    crash_at("counting", 1, EACH_KIND);
    crash_at("counted", 0, EACH_KIND);
    crash_at("publishing", 0, EACH_KIND);
    crash_at("published", 0, EACH_KIND);
}

TEST(the_daemon_dies_on_either_side_of_the_commit) {
    needs_crash_points();
    crash_at("requested", 0, EACH_KIND);
    crash_at("answering", 0, EACH_KIND);
}

TEST(the_daemon_dies_on_either_side_of_a_declaration) {
    needs_crash_points();
    gradd_job *job = open_job();
    for (uint32_t i = 0; i < TENSORS; i++) {
        assert_true(arm(i % 3 ? "declaring" : "declared", 0));
        declare(job, small_model, i);
        assert_false(is_armed());
        randomise(job, i, "weights", i);
    }
    gradd_job *twin = start_job(small_model);
    for (unsigned step = 0; step < WINDOW; step++) {
        prepare_step(job, twin, step);
        must(take_step(job, step));
        assert_same(job, twin);
    }
    finish(job, twin);
}

/* ---- Kills at any instant ---- */

/* Watches the job's memory, to strike while a runner is writing to it. */
struct killer {
    const struct job_control *control;
    int control_fd;
    uint64_t random;
    unsigned runners, daemons; /* left to kill in this step */
    unsigned kills, in_runs;   /* in all, and those that stopped a worker in the middle of a run */
    atomic_bool done;
};

/* The only job's, which libgradd keeps in order to hand it back. */
static int find_control_fd(void) {
    for (int fd = 0; fd < 1024; fd++) {
        char path[64];
        char target[64] = "";
        (void)snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        if (readlink(path, target, sizeof target - 1) > 0 && strstr(target, "gradd-control"))
            return fd;
    }
    return -1;
}

static pid_t runner_of(const struct killer *killer) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = RUNNER_LOCK, .l_len = 1};
    return fcntl(killer->control_fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK ? lock.l_pid
                                                                                    : 0;
}

enum { CLAIMS = 9 }; /* of large_model */

static uint64_t sum_of_markers(const struct killer *killer) {
    uint64_t sum = 0;
    for (unsigned i = 0; i < CLAIMS; i++)
        sum += killer->control->commit.journals[i].marker;
    return sum;
}

static void *kill_writers(void *argument) {
    struct killer *killer = argument;
    uint64_t markers = sum_of_markers(killer);
    while (!killer->done && killer->runners + killer->daemons) {
        usleep(random_below(&killer->random, 500));
        const pid_t runner = runner_of(killer);
        if (!runner || !killer->control->committing || sum_of_markers(killer) == markers)
            continue;
        const bool daemon =
            random_below(&killer->random, killer->runners + killer->daemons) < killer->daemons;
        /* A runner takes a while to notice the end of its daemon, and might finish meanwhile. */
        if (daemon)
            kill(daemon_pid, SIGKILL);
        kill(runner, SIGKILL);
        --*(daemon ? &killer->daemons : &killer->runners);
        while (runner_of(killer) == runner)
            usleep(100);
        markers = sum_of_markers(killer);
        killer->kills++;
        killer->in_runs += markers % (1U << JOURNAL_LENGTH_BITS) != 0;
    }
    return NULL;
}

/* All but a step's first kill fall in its recovery. The kills go on until enough have been hits,
 * which on a busy machine takes longer. */
TEST(kills_at_random_in_a_pass_and_in_its_recovery) {
    gradd_job *job = start_job(large_model);
    struct killer killer = {.control_fd = find_control_fd(), .random = 1};
    void *control = mmap(NULL, sizeof *killer.control, PROT_READ, MAP_SHARED, killer.control_fd, 0);
    assert_true(control != MAP_FAILED);
    killer.control = control;
    gradd_job *twin = start_job(large_model);
    for (unsigned step = 0; step < STEPS || killer.in_runs < 20; step++) {
        assert_true(step < 50 * STEPS);
        prepare_step(job, twin, step);
        killer.runners = 4;
        killer.daemons = 1;
        killer.done = false;
        pthread_t thread;
        assert_int_equal(pthread_create(&thread, NULL, kill_writers, &killer), 0);
        const gradd_code code = take_step(job, step);
        killer.done = true;
        assert_int_equal(pthread_join(thread, NULL), 0);
        must(code);
        assert_same(job, twin);
    }
    must(take_step(job, 0)); /* the last kill may have come after its step, and left no daemon */
    print_message("%u kills, %u of them in the middle of a run\n", killer.kills, killer.in_runs);
    munmap(control, sizeof *killer.control);
    finish(job, twin);
}

#define WITH_DAEMON(test) cmocka_unit_test_setup_teardown(test, start_daemon, stop_daemon)

int main(int argc, char **argv) {
    if (argc != 2 || !mkdtemp(directory))
        return EXIT_FAILURE;
    gradd_path = argv[1];
    (void)snprintf(socket_path, sizeof socket_path, "%s/socket", directory);
    (void)snprintf(crash_path, sizeof crash_path, "%s/crash", directory);
    (void)snprintf(log_path, sizeof log_path, "%s/log", directory);
    setenv("GRADD_CRASH_FILE", crash_path, true);
    cmocka_set_test_filter(getenv("GRADD_TEST_ONLY"));
    const struct CMUnitTest tests[] = {
        /* First, because it would find the control file of a test that has failed. */
        WITH_DAEMON(kills_at_random_in_a_pass_and_in_its_recovery),
        WITH_DAEMON(the_runner_dies_at_each_point_of_the_commit),
        WITH_DAEMON(the_daemon_dies_on_either_side_of_the_commit),
        WITH_DAEMON(the_daemon_dies_on_either_side_of_a_declaration),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    return rmdir(directory) != 0 || failures;
}
