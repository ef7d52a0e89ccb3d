/* An offloaded job's step is applied exactly once, and all of its weights return to the GPU, when
 * its runner or its daemon dies in the middle. */
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include "common/signals.h"
#include "tests/gpu/trainer.h"

static const gradd_step plain;

TEST(the_runner_dies_at_each_point_of_the_commit) {
#ifndef GRADD_CRASH_POINTS
    skip();
#endif
    static const char *const points[] = {"decided 0",  "committed 0", "applying 0", "applying 5",
                                         "counting 2", "applied 0",   "published 0"};
    char variable[PATH_MAX];
    (void)snprintf(variable, sizeof variable, "GRADD_CRASH_FILE=%s", node_path("crash"));
    node_start((struct node){.variable = variable});
    struct trainer *trainer = trainer_start((struct plan){
        OFFLOADED,
        .settings = "{\"memory\": {\"gradient_accumulation\": {\"accumulation_steps\": 3}}}",
    });
    for (size_t i = 0; i < 3 * COUNT_OF(points); i++) {
        AUTO_CLOSE const int fd = open(node_path("crash"), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        assert_true(dprintf(fd, "%s", points[i / 3]) > 0);
        trainer_train(trainer, 1, plain);
        assert_int_not_equal(access(node_path("crash"), F_OK), 0);
    }
    trainer_finish(trainer);
}

/* A link so slow that the last segments arrive only after the next runner has started. */
struct slow_link {
    struct signals *signals;
    pid_t runner;
    uint32_t segments;
    pthread_t thread;
};

static void *deliver_the_rest(void *context) {
    const struct slow_link *link = context;
    sleep(1);
    signals_deliver(link->signals, link->segments);
    return NULL;
}

static int replace_daemon_half_way(void *context) {
    struct slow_link *link = context;
    if (link->segments)
        return 0;
    link->segments = link->signals->delivered - 1;
    signals_deliver(link->signals, link->segments / 2);
    assert_int_equal(kill(link->runner, SIGCONT), 0);
    assert_soon(link->signals->updated[link->segments / 2 - 1]);
    node_replace((struct node){0});
    assert_int_equal(pthread_create(&link->thread, NULL, deliver_the_rest, link), 0);
    return 0;
}

TEST(the_daemon_dies_with_gradients_on_their_way) {
    node_start((struct node){0});
    struct trainer *trainer = trainer_start((struct plan){.arrangement = OFFLOADED});
    trainer_train(trainer, 1, plain);
    struct slow_link link = {
        mmap(NULL, sizeof *link.signals, PROT_READ | PROT_WRITE, MAP_SHARED,
             buffer_of(trainer->job, 0, "exp_avg").fd, 0),
        .runner = trainer_runner(trainer),
    };
    assert_true(link.signals != MAP_FAILED);
    assert_int_equal(kill(link.runner, SIGSTOP), 0);
    gradd_set_interrupt(client, replace_daemon_half_way, &link);
    trainer_train(trainer, 1, plain);
    gradd_set_interrupt(client, NULL, NULL);
    assert_int_equal(pthread_join(link.thread, NULL), 0);
    munmap(link.signals, sizeof *link.signals);
    trainer_train(trainer, 1, plain);
    trainer_finish(trainer);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(the_runner_dies_at_each_point_of_the_commit),
        NODE_TEST(the_daemon_dies_with_gradients_on_their_way),
    };
    return node_main(argc, argv, tests, COUNT_OF(tests));
}
