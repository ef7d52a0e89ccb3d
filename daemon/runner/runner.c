#include "daemon/runner/runner.h"

#include <errno.h>
#include <pwd.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "common/channel.h"
#include "daemon/runner/confine.h"
#include "daemon/runner/step.h"

static struct memory memory;
static struct workers workers;
static struct trainer trainer;
static struct work work;
static struct cpu_pass cpu;
static struct device device;
static const struct stepper stepper = {&work, &cpu, &device};

static bool receive(void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        const ssize_t count = read(RUNNER_CHANNEL_FD, (char *)data + done, size - done);
        if (count == 0 || (count < 0 && errno != EINTR))
            return false;
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

static bool transmit(const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        const ssize_t count =
            send(RUNNER_CHANNEL_FD, (const char *)data + done, size - done, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            return false;
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

static bool reply(gradd_code code, const void *data, size_t size) {
    const struct reply header = {code, (uint32_t)size};
    return transmit(&header, sizeof header) && transmit(data, size);
}

static bool report(gradd_code code, const gradd_error *error) {
    return reply(code, error->message, code == GRADD_OK ? 0 : strlen(error->message));
}

static gradd_code start(const struct start_command *command, gradd_error *error) {
    unsigned cpus;
    TRY(confine(command, &cpus, error));
    TRY(memory_open(&memory, error));
    /* Not initialisers, which would put these large structs into the executable. */
    trainer.control = memory.control;
    work.memory = device.memory = &memory;
    cpu.workers = device.workers = &workers;
    cpu.trainer = device.trainer = &trainer;
    cpu.work = &work;
    cpu.isa = command->isa;
    const unsigned threads = command->threads ? command->threads : min_u64(cpus, MAX_THREADS);
    return workers_start(&workers, threads, memory.control, error);
}

static gradd_code map(uint32_t index, gradd_error *error) {
    const struct cut_counts before = memory.cuts.count;
    gradd_code code = memory_add_extent(&memory, index, &workers, error);
    if (code == GRADD_OK)
        code = work_reserve(&work, error);
    if (code == GRADD_OK && memory.control->extents[index].home != HOME_HOST)
        code = device_add_extent(&device, index, error);
    if (code != GRADD_OK)
        memory_drop_extent(&memory, index, before);
    return code;
}

static bool move_to_gpu(const struct move_command *move) {
    gradd_error error;
    uint32_t reached;
    const gradd_code code = device_move_in(&device, move, &reached, &error);
    return code == GRADD_OK ? reply(code, &reached, sizeof reached) : report(code, &error);
}

static char *locate(const struct copy_command *copy) {
    char *buffer = memory_at(&memory, &memory.control->tensors[copy->tensor], copy->buffer, 0);
    return buffer + copy->offset;
}

/* gradd has checked the command. Returns false if the channel is gone. */
static bool serve(const struct command *command) {
    gradd_error error;
    switch (command->kind) {
    case COMMAND_MAP:
        return report(map(command->extent, &error), &error);
    case COMMAND_WRITE:
        return receive(locate(&command->copy), command->copy.size) && reply(GRADD_OK, NULL, 0);
    case COMMAND_READ:
        return reply(GRADD_OK, locate(&command->copy), command->copy.size);
    case COMMAND_STEP:
        return report(stepper_step(&stepper, &error), &error);
    case COMMAND_TO_GPU:
        return move_to_gpu(&command->move);
    case COMMAND_TO_HOST:
        return report(device_move_out(&device, &command->move, &error), &error);
    case COMMAND_NOTHING:
        return reply(GRADD_OK, NULL, 0);
    default:
        return false;
    }
}

int runner_main(void) {
    /* A terminal or a service manager signals gradd's whole group. gradd then lets the step in
     * flight finish. */
    (void)signal(SIGTERM, SIG_IGN);
    (void)signal(SIGINT, SIG_IGN);
    (void)signal(SIGHUP, SIG_IGN);
    (void)signal(SIGXFSZ, SIG_IGN); /* `ulimit -f` then refuses one request, and spares the job */

    struct command command;
    if (!receive(&command, sizeof command) || command.kind != COMMAND_START) {
        (void)fputs(RUNNER_NAME " got no job: only gradd starts it\n", stderr);
        return 1;
    }
    struct started started = {0};
    const struct passwd *user = getpwuid(command.start.uid);
    if (user)
        (void)snprintf(started.user, sizeof started.user, "%s", user->pw_name);
    gradd_error error;
    if (start(&command.start, &error) != GRADD_OK) {
        report(error.code, &error);
        return 1;
    }
    started.threads = workers.count;
    bool connected = reply(GRADD_OK, &started, sizeof started);
    while (connected)
        connected = receive(&command, sizeof command) && serve(&command);
    return 0;
}
