/* The trainer, the runner or the daemon dies or stalls while a job is on a GPU. */
#include <fcntl.h>
#include <sys/wait.h>

#include "tests/gpu/trainer.h"

static const gradd_step plain;

/* ---- The trainer ---- */

enum { ELEMENTS = 8 * SEGMENT };

/* Adagrad's sum counts the steps, in each element. The file "state" leads to it. */
static void train_until_killed(enum arrangement arrangement, bool named, bool stepping) {
    static const struct shape model[] = {{.elements = ELEMENTS}, END_OF_MODEL};
    node_join();
    struct trainer *trainer = trainer_start_with(
        (struct plan){arrangement, &(struct recipe){.rule = "adagrad"}, .name = named ? "x" : NULL},
        model);
    must(gradd_job_close(trainer->twin, &error));
    const struct held *held = &trainer->tensors[0];
    {
        ENTER(gpu, 0);
        gpu_fill(gpu, trainer->stream, held->gradient, 0x3f800000 /* 1.0 */,
                 ELEMENTS * sizeof(float));
    }
    must(gradd_job_fetch_state(trainer->job, &error));
    const gradd_buffer sum = buffer_of(trainer->job, 0, "sum");
    char where[64];
    (void)snprintf(where, sizeof where, "%d %zu", sum.fd, (size_t)sum.offset);
    for (int i = 0; stepping || i < 2; i++) {
        if (!trainer->facts->pooled)
            must(gradd_job_bind(trainer->job, 0, held->weights, held->gradient, &error));
        must(gradd_job_step(trainer->job, &(gradd_step){.stream = trainer->stream}, &error));
        if (i == 1)
            assert_int_equal(symlink(where, node_path("state")), 0);
    }
    sleep(60);
    _exit(EXIT_FAILURE);
}

static int open_state(pid_t child, off_t *offset) {
    char where[64] = "";
    assert_soon(readlink(node_path("state"), where, sizeof where - 1) > 0);
    unlink(node_path("state"));
    char *rest;
    const long fd = strtol(where, &rest, 10);
    *offset = strtol(rest, NULL, 10);
    (void)snprintf(where, sizeof where, "/proc/%d/fd/%ld", child, fd);
    return open(where, O_RDONLY | O_CLOEXEC);
}

/* From element `first` on, the state is on the host. */
static void check_whole(int fd, off_t offset, size_t first) {
    static float sum[ELEMENTS];
    assert_soon(strcmp(job_text("x", "state"), "attached") != 0);
    assert_string_equal(job_text("x", "state"), "detached");
    const double steps = job_number("x", "completed_steps");
    assert_int_equal(pread(fd, sum, sizeof sum, offset), sizeof sum);
    for (size_t i = first; i < ELEMENTS; i++)
        assert_true(sum[i] == steps);
}

TEST(a_killed_trainer_leaks_nothing_and_leaves_a_named_job_whole) {
    static const struct {
        enum arrangement arrangement;
        bool named, stepping;
    } cases[] = {
        {POOLED, false, false}, {POOLED, true, true},     {SPLIT, false, true},
        {SPLIT, true, true},    {OFFLOADED, false, true}, {OFFLOADED, true, true},
    };
    const char *number = getenv("GRADD_TEST_CASE");
    if (number) {
        const size_t i = strtoul(number, NULL, 10);
        train_until_killed(cases[i].arrangement, cases[i].named, cases[i].stepping);
    }
    node_start((struct node){0});
    const uint64_t before = free_bytes();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char variable[32];
        (void)snprintf(variable, sizeof variable, "GRADD_TEST_CASE=%zu", i);
        const pid_t child = start_child(variable);
        off_t offset;
        AUTO_CLOSE const int fd = open_state(child, &offset);
        int status;
        assert_int_equal(kill(child, SIGKILL), 0);
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(status, SIGKILL);
        if (cases[i].named) {
            check_whole(fd, offset, (size_t)(job_number("x", "gpu_share") * ELEMENTS));
            must(gradd_remove_job(client, "x", &error));
        }
        assert_soon(level_number(HOST, "used_bytes") == 0 && level_number(0, "used_bytes") == 0);
        assert_soon(is_free_again(before));
    }
}

/* ---- The runner and the daemon ---- */

struct delivery {
    pid_t process;
    int signal;
    pid_t stopped; /* which then goes on */
};

static int deliver(void *context) {
    struct delivery *delivery = context;
    if (delivery->signal) {
        kill(delivery->process, delivery->signal);
        kill(delivery->stopped, SIGCONT);
    }
    delivery->signal = 0;
    return 0;
}

/* The step waits for a stopped runner until the signal has been sent. */
static gradd_code step_with_signal(struct trainer *trainer, pid_t process, int signal) {
    struct delivery delivery = {process, signal, trainer_runner(trainer)};
    trainer_backward(trainer);
    assert_int_equal(kill(delivery.stopped, SIGSTOP), 0);
    gradd_set_interrupt(client, deliver, &delivery);
    const gradd_code code =
        gradd_job_step(trainer->job, &(gradd_step){.stream = trainer->stream}, &error);
    gradd_set_interrupt(client, NULL, NULL);
    return code;
}

TEST(a_killed_runner_fails_its_job_and_leaks_nothing) {
    node_start((struct node){0});
    const uint64_t before = free_bytes();
    for (int during_step = 0; during_step < 2; during_step++) {
        struct trainer *trainer =
            trainer_start((struct plan){.arrangement = during_step ? SPLIT : POOLED});
        trainer_train(trainer, 1, plain);
        const pid_t runner = trainer_runner(trainer);
        if (!during_step)
            assert_int_equal(kill(runner, SIGKILL), 0);
        assert_fails(during_step ? step_with_signal(trainer, runner, SIGKILL)
                                 : gradd_job_fetch_state(trainer->job, &error),
                     GRADD_ABORTED, "killed by signal 9");
        assert_true(trainer_has_same_weights(trainer));
        assert_soon(level_number(0, "used_bytes") == 0);
        trainer_free(trainer);
        assert_soon(is_free_again(before));
    }
}

TEST(a_step_in_flight_at_sigterm_is_finished) {
    const pid_t gradd = node_start((struct node){0});
    const uint64_t before = free_bytes();
    struct trainer *trainer = trainer_start((struct plan){.arrangement = SPLIT});
    trainer_train(trainer, 1, plain);
    must(step_with_signal(trainer, gradd, SIGTERM));
    assert_int_equal(gradd_job_progress(trainer->job)->completed_steps, 2);
    node_await_exit();
    assert_fails(trainer_step(trainer, plain), GRADD_UNAVAILABLE, "lost the connection");
    trainer_free(trainer);
    assert_true(is_free_again(before));
}

static int always(void *context) {
    (void)context;
    return 1;
}

static gradd_code interrupt_step(struct trainer *trainer) {
    const pid_t runner = trainer_runner(trainer);
    trainer_backward(trainer);
    assert_int_equal(kill(runner, SIGSTOP), 0);
    gradd_set_interrupt(client, always, NULL);
    const gradd_code code = trainer_step(trainer, plain);
    gradd_set_interrupt(client, NULL, NULL);
    assert_int_equal(kill(runner, SIGCONT), 0);
    assert_int_equal(code, GRADD_INTERRUPTED);
    return gradd_job_wait(trainer->job, &error);
}

TEST(an_interrupted_step_is_applied_once_or_says_that_it_was_not) {
    node_start((struct node){0});
    struct trainer *trainer = trainer_start((struct plan){.arrangement = SPLIT});
    /* The first step is still placing the state. */
    assert_fails(interrupt_step(trainer), GRADD_FAILED_PRECONDITION, "take it again");
    must(trainer_step(trainer, plain));
    must(interrupt_step(trainer));
    must(gradd_job_step(trainer->twin, NULL, &error));
    trainer_finish(trainer);
}

TEST(a_forked_child_frees_the_job_without_harm) {
    node_start((struct node){0});
    struct trainer *trainer = trainer_start((struct plan){.arrangement = SPLIT});
    trainer_train(trainer, 1, plain);
    trainer_backward(trainer);
    const pid_t child = fork();
    if (child == 0) {
        const gradd_code code = gradd_job_offer(trainer->job, 0, NULL, false, NULL, NULL);
        gradd_job_free(trainer->job);
        _exit(code != GRADD_FAILED_PRECONDITION);
    }
    int status;
    assert_true(waitpid(child, &status, 0) == child && status == 0);
    must(trainer_step(trainer, plain));
    trainer_finish(trainer);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(a_killed_trainer_leaks_nothing_and_leaves_a_named_job_whole),
        NODE_TEST(a_killed_runner_fails_its_job_and_leaks_nothing),
        NODE_TEST(a_step_in_flight_at_sigterm_is_finished),
        NODE_TEST(an_interrupted_step_is_applied_once_or_says_that_it_was_not),
        NODE_TEST(a_forked_child_frees_the_job_without_harm),
    };
    return node_main(argc, argv, tests, COUNT_OF(tests));
}
