#include "daemon/cluster/ledger.h"

#include "common/text.h"

struct ledger_task {
    struct account *account; /* null to ask what is free */
    uid_t uid;
    uint64_t bytes;
    gradd_code code;
    gradd_error *error;
};

static uint64_t free_for(const struct ledger *ledger, const struct account *account) {
    return min_u64(
        ledger->pool_bytes - ledger->lent_bytes,
        excess(host_room(ledger->levels, account, 1, 0).bytes, host_held(ledger->levels, account)));
}

static gradd_code set(struct ledger *ledger, struct account *account, uint64_t bytes,
                      gradd_error *error) {
    const uint64_t held = host_held(ledger->levels, account);
    const uint64_t room = bytes > held ? free_for(ledger, account) : 0;
    if (bytes > held + room)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED, "it has %s left to lend, not %s; %s",
                    text_bytes(room).text, text_bytes(bytes - held).text,
                    room == ledger->pool_bytes - ledger->lent_bytes
                        ? "raise its memory.cross_node_pooling.pool_size_mb"
                        : "see the use and the quotas of its RAM in `gradctl pools` there");
    host_set(ledger->levels, account, bytes);
    ledger->lent_bytes += bytes - held; /* wraps, to subtract */
    return GRADD_OK;
}

static gradd_code carry_out(struct ledger *ledger, struct ledger_task *task) {
    struct account *account = task->account;
    if (!account) {
        task->bytes = free_for(ledger, &(struct account){.user = &(struct user_account){0}});
        return GRADD_OK;
    }
    if (!account->user)
        TRY(account_open(account, &ledger->levels->users, task->uid, task->error));
    const gradd_code code = set(ledger, account, task->bytes, task->error);
    if (!host_held(ledger->levels, account)) {
        account_close(account);
        *account = (struct account){0};
    }
    return code;
}

static void on_wake(uv_async_t *wake) {
    struct ledger *ledger = CONTAINER_OF(wake, struct ledger, wake);
    struct ledger_task *task = atomic_exchange(&ledger->task, NULL);
    if (!task)
        return;
    task->code = carry_out(ledger, task);
    sem_post(&ledger->done);
}

static void run(struct ledger *ledger, struct ledger_task *task) {
    ledger->task = task;
    uv_async_send(&ledger->wake);
    while (sem_wait(&ledger->done) != 0) {
    }
    ledger->task = NULL;
}

gradd_code ledger_set(struct ledger *ledger, struct account *account, uid_t uid, uint64_t bytes,
                      gradd_error *error) {
    if (!bytes && !account->user)
        return GRADD_OK;
    struct ledger_task task = {account, uid, bytes, .error = error};
    run(ledger, &task);
    return task.code;
}

uint64_t ledger_free(struct ledger *ledger) {
    struct ledger_task task = {0};
    run(ledger, &task);
    return task.bytes;
}

void ledger_open(struct ledger *ledger, uv_loop_t *loop, struct levels *levels, uint64_t bytes) {
    *ledger = (struct ledger){.levels = levels, .pool_bytes = bytes};
    sem_init(&ledger->done, 0, 0);
    uv_async_init(loop, &ledger->wake, on_wake);
}
