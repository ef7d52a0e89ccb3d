#include "daemon/cluster/lender.h"

#include <fcntl.h>
#include <string.h>

#include "common/text.h"
#include "daemon/log.h"

#define REFUSE(error, ...) FAIL((error), GRADD_INVALID_ARGUMENT, __VA_ARGS__)
#define MOST_LOAN_BYTES (4 * (uint64_t)MAX_PAGES * PAGE_BYTES)

enum { LEAF_PAGES = 4096, LEAVES = MOST_LOAN_BYTES / PAGE_BYTES / LEAF_PAGES };

/* A loan is sparse, so only the runs of pages of which it has any have stamps. */
struct leaf {
    uint32_t pages;
    uint64_t stamps[LEAF_PAGES]; /* 0 for a page that it does not have */
};

struct lent {
    struct lent *next;
    uid_t uid;
    uint8_t job[JOB_ID_SIZE]; /* of a whole copy, its holder */
    uint64_t series, copy;
    struct debtor debtor; /* with the loan's bytes */
    double renewed;
    struct account account;
    int fd;
    struct leaf *leaves[LEAVES];
    bool whole;

    /* Of a whole copy. */
    uint64_t step;
    uint64_t committed; /* a stamp of its holder's, or 0 */
    uint8_t former[JOB_ID_SIZE];
    bool holder_left;
    uint8_t label[MOST_LABEL_BYTES];
    size_t label_size;
};

void lender_open(struct lender *lender, uv_loop_t *loop, struct levels *levels,
                 const struct node_config *config) {
    *lender = (struct lender){
        .config = config, .lock = PTHREAD_MUTEX_INITIALIZER, .looked = monotonic_seconds()};
    ledger_open(&lender->ledger, loop, levels, config->cluster.pool_size_mb * MIB);
}

/* Freeing gigabytes takes the kernel a while. */
static void unlock(struct lender *lender) {
    struct lent *ended = lender->ended;
    lender->ended = NULL;
    pthread_mutex_unlock(&lender->lock);
    for (struct lent *next; ended; ended = next) {
        next = ended->next;
        cleanup_close(&ended->fd);
        for (size_t i = 0; i < LEAVES; i++)
            free(ended->leaves[i]);
        free(ended);
    }
}

/* Its `next` is of no use afterwards. */
static void end_loan(struct lender *lender, struct lent *loan) {
    struct lent **link = &lender->loans;
    while (*link != loan)
        link = &(*link)->next;
    *link = loan->next;
    loan->next = lender->ended;
    lender->ended = loan;
    ledger_set(&lender->ledger, &loan->account, loan->uid, 0, NULL);
}

/* The body may end the loan. */
#define FOR_EACH_LOAN(name, lender)                                                                \
    for (struct lent * (name) = (lender)->loans, *following;                                       \
         (name) && (following = (name)->next, true); (name) = following)

static bool is_of_job(const struct lent *loan, const Gradd__V1__Borrower *job) {
    return loan->uid == job->uid && memcmp(loan->job, job->id.data, JOB_ID_SIZE) == 0;
}

static bool is_kept_for(const struct lent *loan, const Gradd__V1__Borrower *job) {
    return loan->whole && loan->uid == job->uid && loan->series == job->series;
}

static bool was_of_job(const struct lent *loan, const Gradd__V1__Borrower *job) {
    return loan->whole && loan->uid == job->uid &&
           memcmp(loan->former, job->id.data, JOB_ID_SIZE) == 0;
}

static bool is_held_by(const struct lent *loan, const Gradd__V1__Borrower *job) {
    return is_of_job(loan, job) || (loan->holder_left && was_of_job(loan, job));
}

static void hand_over(struct lent *loan, const Gradd__V1__Borrower *job) {
    if (!is_of_job(loan, job)) {
        if (!loan->holder_left)
            memcpy(loan->former, loan->job, JOB_ID_SIZE);
        memcpy(loan->job, job->id.data, JOB_ID_SIZE);
        loan->committed = 0;
    }
    loan->holder_left = false;
}

static gradd_code check_job(const Gradd__V1__Borrower *job, gradd_error *error) {
    if (!job || job->id.len != JOB_ID_SIZE)
        return REFUSE(error, "a borrower needs an id of %d bytes", JOB_ID_SIZE);
    return GRADD_OK;
}

static void renew(const struct lender *lender, struct lent *loan, uint64_t instance,
                  const char *node) {
    loan->renewed = lender->clock;
    loan->debtor.instance = instance;
    text_printable(loan->debtor.node, sizeof loan->debtor.node, node);
}

static bool is_living(const struct lent *loan, const Gradd__V1__Greeting *greeting) {
    for (size_t i = 0; i < greeting->n_living; i++)
        if (is_held_by(loan, greeting->living[i]))
            return true;
    return false;
}

/* Returns whether they end the loan. */
static bool hear_notices(struct lent *loan, const Gradd__V1__Greeting *greeting) {
    for (size_t i = 0; i < greeting->n_notices; i++) {
        const Gradd__V1__Notice *notice = greeting->notices[i];
        if (notice->arrived) {
            if (is_kept_for(loan, notice->job))
                hand_over(loan, notice->job);
        } else if (is_held_by(loan, notice->job) && (!loan->whole || notice->forget_copies)) {
            return true;
        } else if (is_of_job(loan, notice->job)) {
            loan->holder_left = true;
        }
    }
    return false;
}

gradd_code lender_greet(struct lender *lender, const Gradd__V1__Greeting *greeting,
                        Gradd__V1__Welcome *out, gradd_error *error) {
    for (size_t i = 0; i < greeting->n_living; i++)
        TRY(check_job(greeting->living[i], error));
    for (size_t i = 0; i < greeting->n_notices; i++)
        TRY(check_job(greeting->notices[i]->job, error));
    pthread_mutex_lock(&lender->lock);
    FOR_EACH_LOAN (loan, lender) {
        if (hear_notices(loan, greeting)) {
            end_loan(lender, loan);
        } else if (is_living(loan, greeting)) {
            renew(lender, loan, greeting->instance, greeting->node);
            *(loan->copy ? &out->copy_bytes : &out->page_bytes) += loan->debtor.bytes;
        }
    }
    out->pool_bytes = lender->ledger.pool_bytes;
    out->free_bytes = out->pool_bytes ? ledger_free(&lender->ledger) : 0;
    unlock(lender);
    return GRADD_OK;
}

/* `below` may be 0, for no bound. */
static struct lent *find_newest(const struct lender *lender, const Gradd__V1__Borrower *job,
                                uint64_t below) {
    struct lent *newest = NULL;
    FOR_EACH_LOAN (loan, lender)
        if (is_kept_for(loan, job) && (!below || loan->step < below) &&
            (!newest || loan->step > newest->step))
            newest = loan;
    return newest;
}

static struct lent *find_loan(const struct lender *lender, enum relay_kind kind,
                              const Gradd__V1__LoanRequest *request) {
    if (kind == RELAY_FIND)
        return find_newest(lender, request->job, request->below_step);
    FOR_EACH_LOAN (loan, lender)
        if (loan->copy == request->copy &&
            (loan->whole ? kind == RELAY_READ && is_kept_for(loan, request->job)
                         : is_of_job(loan, request->job)))
            return loan;
    return NULL;
}

static gradd_code open_loan(struct lender *lender, const Gradd__V1__LoanRequest *request,
                            struct lent **out, gradd_error *error) {
    FOR_EACH_LOAN (loan, lender) /* a job writes one copy at a time, so that one was given up */
        if (request->copy && loan->copy && !loan->whole && is_of_job(loan, request->job))
            end_loan(lender, loan);
    AUTO_CLOSE int fd = -1;
    TRY(pool_create_file("gradd-lent", 0, &fd, error));
    struct lent *loan = *out = malloc(sizeof *loan);
    if (!loan)
        return FAIL_NO_MEMORY(error);
    *loan = (struct lent){lender->loans, request->job->uid, .series = request->job->series,
                          .copy = request->copy, .fd = take_fd(&fd)};
    memcpy(loan->job, request->job->id.data, JOB_ID_SIZE);
    lender->loans = loan;
    return GRADD_OK;
}

static uint64_t stamp_of(const struct lent *loan, uint64_t page) {
    const struct leaf *leaf = loan->leaves[page / LEAF_PAGES];
    return leaf ? leaf->stamps[page % LEAF_PAGES] : 0;
}

/* A stamp of 0 takes the page away. Only a new page can fail, and sets errno. */
static bool set_stamp(struct lent *loan, uint64_t page, uint64_t stamp) {
    struct leaf **leaf = &loan->leaves[page / LEAF_PAGES];
    if (!*leaf && !(*leaf = calloc(1, sizeof **leaf)))
        return false;
    uint64_t *own = &(*leaf)->stamps[page % LEAF_PAGES];
    (*leaf)->pages += (stamp != 0) - (*own != 0);
    *own = stamp;
    if (!(*leaf)->pages) {
        free(*leaf);
        *leaf = NULL;
    }
    return true;
}

static void punch(const struct lent *loan, uint64_t page) {
    fallocate(loan->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)(page * PAGE_BYTES),
              PAGE_BYTES);
}

static gradd_code reserve(struct lender *lender, struct lent *loan,
                          const Gradd__V1__LoanRequest *request, gradd_error *error) {
    const uint64_t first = request->offset / PAGE_BYTES;
    const uint64_t end = first + request->size / PAGE_BYTES;
    uint64_t bytes = loan->debtor.bytes;
    for (uint64_t page = first; page < end; page++)
        bytes += stamp_of(loan, page) ? 0 : PAGE_BYTES;
    TRY(ledger_set(&lender->ledger, &loan->account, loan->uid, bytes, error));
    for (uint64_t page = first; page < end; page++) {
        const uint64_t before = stamp_of(loan, page);
        if (before > request->stamp)
            continue;
        punch(loan, page);
        if (fallocate(loan->fd, 0, (off_t)(page * PAGE_BYTES), PAGE_BYTES) != 0 ||
            !set_stamp(loan, page, request->stamp)) {
            error_set(error, GRADD_RESOURCE_EXHAUSTED, "it cannot take the memory: %m; free some");
            punch(loan, page);
            ledger_set(&lender->ledger, &loan->account, loan->uid, loan->debtor.bytes, NULL);
            return GRADD_RESOURCE_EXHAUSTED;
        }
        loan->debtor.bytes += before ? 0 : PAGE_BYTES;
    }
    return GRADD_OK;
}

static gradd_code discard(struct lender *lender, struct lent *loan,
                          const Gradd__V1__LoanRequest *request) {
    const uint64_t end = (request->offset + request->size) / PAGE_BYTES;
    for (uint64_t page = request->offset / PAGE_BYTES; page < end; page++) {
        if (!stamp_of(loan, page) || stamp_of(loan, page) > request->stamp)
            continue;
        punch(loan, page);
        set_stamp(loan, page, 0);
        loan->debtor.bytes -= PAGE_BYTES;
    }
    return ledger_set(&lender->ledger, &loan->account, loan->uid, loan->debtor.bytes, NULL);
}

static gradd_code missing(gradd_error *error) {
    return FAIL(error, GRADD_NOT_FOUND,
                "it does not have that loan: it was restarted, or took the loan back");
}

static gradd_code transfer(struct lent *loan, const Gradd__V1__LoanRequest *request,
                           ProtobufCBinaryData *answer, gradd_error *error) {
    const uint64_t page = request->offset / PAGE_BYTES;
    if (!stamp_of(loan, page))
        return missing(error);
    if (!answer && stamp_of(loan, page) > request->stamp)
        return GRADD_OK;
    const ssize_t count =
        answer ? pread(loan->fd, answer->data, request->size, (off_t)request->offset)
               : pwrite(loan->fd, request->data.data, request->size, (off_t)request->offset);
    if (count != (ssize_t)request->size)
        return FAIL(error, GRADD_INTERNAL, "it cannot use its own memory: %m");
    if (answer)
        answer->len = request->size;
    else
        set_stamp(loan, page, request->stamp);
    return GRADD_OK;
}

static void forget(struct lender *lender, const Gradd__V1__LoanRequest *request) {
    FOR_EACH_LOAN (loan, lender) {
        const bool is_late = is_of_job(loan, request->job) && loan->committed > request->stamp;
        if (is_kept_for(loan, request->job) && !is_late &&
            (loan->step < request->least_step || loan->step >= request->below_step))
            end_loan(lender, loan);
    }
}

static gradd_code commit(struct lender *lender, struct lent *loan,
                         const Gradd__V1__LoanRequest *request, gradd_error *error) {
    if (loan->series != request->job->series)
        return FAIL(error, GRADD_NOT_FOUND, "the job was renamed while it wrote the copy");
    forget(lender, request);
    loan->whole = true;
    loan->step = request->below_step;
    loan->committed = request->stamp;
    memcpy(loan->label, request->data.data, loan->label_size = request->size);
    FOR_EACH_LOAN (kept, lender) {
        if (is_kept_for(kept, request->job)) {
            hand_over(kept, request->job);
            memcpy(kept->former, kept->job, JOB_ID_SIZE);
        }
    }
    return GRADD_OK;
}

static gradd_code check_holder(const struct lender *lender, const Gradd__V1__Borrower *job,
                               gradd_error *error) {
    const struct lent *newest = find_newest(lender, job, 0);
    if (newest && !is_held_by(newest, job))
        return FAIL(error, GRADD_ALREADY_EXISTS,
                    "it keeps the copy of a later job of that name, on %s", newest->debtor.node);
    return GRADD_OK;
}

static gradd_code check_request(enum relay_kind kind, const Gradd__V1__LoanRequest *request,
                                gradd_error *error) {
    TRY(check_job(request->job, error));
    const uint64_t offset = request->offset;
    const uint64_t size = request->size;
    if (kind == RELAY_FIND || kind == RELAY_FORGET)
        return GRADD_OK;
    if (!request->stamp || !size || offset > MOST_LOAN_BYTES || size > MOST_LOAN_BYTES - offset ||
        request->data.len != (relay_has_data(kind) ? size : 0))
        return REFUSE(error, "a request needs a stamp, 1 byte to 16 TiB, and data of its size");
    if (kind <= RELAY_DISCARD && (offset % PAGE_BYTES || size % PAGE_BYTES))
        return REFUSE(error, "only whole pages are reserved and discarded");
    if (kind == RELAY_RESERVE && size > MOST_RESERVED_PAGES * PAGE_BYTES)
        return REFUSE(error, "at most %d pages are reserved at a time", MOST_RESERVED_PAGES);
    if ((kind == RELAY_WRITE || kind == RELAY_READ) && offset % PAGE_BYTES + size > PAGE_BYTES)
        return REFUSE(error, "a write or a read stays within one page");
    if (kind == RELAY_COMMIT && (!request->copy || size > MOST_LABEL_BYTES))
        return REFUSE(error, "a commit needs a copy, and a label of up to %d bytes",
                      MOST_LABEL_BYTES);
    return GRADD_OK;
}

static gradd_code serve(struct lender *lender, struct lent *loan, enum relay_kind kind,
                        const Gradd__V1__LoanRequest *request, ProtobufCBinaryData *answer,
                        gradd_error *error) {
    switch (kind) {
    case RELAY_RESERVE:
        return reserve(lender, loan, request, error);
    case RELAY_DISCARD:
        return discard(lender, loan, request);
    case RELAY_COMMIT:
        return commit(lender, loan, request, error);
    case RELAY_FIND:
        memcpy(answer->data, loan->label, answer->len = loan->label_size);
        return GRADD_OK;
    default:
        return transfer(loan, request, kind == RELAY_READ ? answer : NULL, error);
    }
}

static gradd_code serve_locked(struct lender *lender, enum relay_kind kind,
                               const Gradd__V1__LoanRequest *request, ProtobufCBinaryData *answer,
                               gradd_error *error) {
    if (request->yields)
        TRY(check_holder(lender, request->job, error));
    if (kind == RELAY_FORGET) {
        forget(lender, request);
        return GRADD_OK;
    }
    struct lent *loan = find_loan(lender, kind, request);
    if (!loan && kind == RELAY_RESERVE && !(request->copy && request->offset))
        TRY(open_loan(lender, request, &loan, error));
    if (!loan)
        return missing(error);
    renew(lender, loan, request->instance, request->node);
    const gradd_code code = serve(lender, loan, kind, request, answer, error);
    if (!loan->debtor.bytes)
        end_loan(lender, loan);
    return code;
}

gradd_code lender_serve(struct lender *lender, enum relay_kind kind,
                        const Gradd__V1__LoanRequest *request, ProtobufCBinaryData *answer,
                        gradd_error *error) {
    TRY(check_request(kind, request, error));
    pthread_mutex_lock(&lender->lock);
    const gradd_code code = serve_locked(lender, kind, request, answer, error);
    unlock(lender);
    return code;
}

void lender_expire(struct lender *lender) {
    pthread_mutex_lock(&lender->lock);
    const double now = monotonic_seconds();
    lender->clock += now - lender->looked < 1 ? now - lender->looked : 1;
    lender->looked = now;
    FOR_EACH_LOAN (loan, lender) {
        const struct node_config *config = lender->config;
        const double longest = loan->whole && config->retention > config->cluster.loan_timeout
                                   ? config->retention
                                   : config->cluster.loan_timeout;
        if (lender->clock - loan->renewed <= longest)
            continue;
        log_event("took back %s from a job of user %u on %s, which has been silent for %s",
                  text_bytes(loan->debtor.bytes).text, loan->uid, loan->debtor.node,
                  text_seconds(longest).text);
        end_loan(lender, loan);
    }
    unlock(lender);
}

void lender_end_all(struct lender *lender) {
    pthread_mutex_lock(&lender->lock);
    FOR_EACH_LOAN (loan, lender) {
        log_event("dropping the %s that a job of user %u on %s has borrowed",
                  text_bytes(loan->debtor.bytes).text, loan->uid, loan->debtor.node);
        end_loan(lender, loan);
    }
    unlock(lender);
}

size_t lender_list(struct lender *lender, struct debtor *out, size_t room) {
    size_t count = 0;
    pthread_mutex_lock(&lender->lock);
    FOR_EACH_LOAN (loan, lender) {
        size_t i = 0;
        while (i < count && out[i].instance != loan->debtor.instance)
            i++;
        if (i < count)
            out[i].bytes += loan->debtor.bytes;
        else if (count < room)
            out[count++] = loan->debtor;
    }
    unlock(lender);
    return count;
}
