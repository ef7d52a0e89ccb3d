#include "daemon/cluster/lender.h"

#include <fcntl.h>
#include <string.h>

#include "common/text.h"
#include "daemon/log.h"

#define REFUSE(error, ...) FAIL((error), GRADD_INVALID_ARGUMENT, __VA_ARGS__)
#define MOST_LOAN_BYTES (4 * (uint64_t)MAX_PAGES * PAGE_BYTES)

struct lent {
    struct lent *next;
    uid_t uid;
    uint8_t job[JOB_ID_SIZE];
    uint64_t series, copy;
    struct debtor debtor; /* with the loan's bytes */
    double renewed;
    struct account account;
    int fd;
    uint64_t *stamps; /* by page; 0 for one that it does not have */
    uint64_t stamp_count;
    bool whole;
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
        free(ended->stamps);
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
        if (is_of_job(loan, greeting->living[i]))
            return true;
    return false;
}

static bool has_departed(const struct lent *loan, const Gradd__V1__Greeting *greeting) {
    for (size_t i = 0; i < greeting->n_departed; i++) {
        const Gradd__V1__Departure *departure = greeting->departed[i];
        if (!loan->whole && is_of_job(loan, departure->job))
            return true;
        /* A departure that is late must spare the copy of the job's successor. */
        if (departure->forget_copies && is_kept_for(loan, departure->job) &&
            (is_of_job(loan, departure->job) || !is_living(loan, greeting)))
            return true;
    }
    return false;
}

gradd_code lender_greet(struct lender *lender, const Gradd__V1__Greeting *greeting,
                        Gradd__V1__Welcome *out, gradd_error *error) {
    for (size_t i = 0; i < greeting->n_living; i++)
        TRY(check_job(greeting->living[i], error));
    for (size_t i = 0; i < greeting->n_departed; i++)
        TRY(check_job(greeting->departed[i]->job, error));
    pthread_mutex_lock(&lender->lock);
    FOR_EACH_LOAN (loan, lender) {
        if (has_departed(loan, greeting)) {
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

static struct lent *find_loan(const struct lender *lender, enum relay_kind kind,
                              const Gradd__V1__LoanRequest *request) {
    FOR_EACH_LOAN (loan, lender) {
        const bool same = loan->copy == request->copy;
        if (loan->whole ? is_kept_for(loan, request->job) &&
                              (kind == RELAY_FIND || (kind == RELAY_READ && same))
                        : is_of_job(loan, request->job) && kind != RELAY_FIND && same)
            return loan;
    }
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

static bool has_page(const struct lent *loan, uint64_t page) {
    return page < loan->stamp_count && loan->stamps[page];
}

static void punch(const struct lent *loan, uint64_t page) {
    fallocate(loan->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)(page * PAGE_BYTES),
              PAGE_BYTES);
}

static gradd_code reach(struct lent *loan, uint64_t pages, gradd_error *error) {
    if (pages <= loan->stamp_count)
        return GRADD_OK;
    const uint64_t count = pages + pages / 2;
    uint64_t *stamps = reallocarray(loan->stamps, count, sizeof *stamps);
    if (!stamps)
        return FAIL_NO_MEMORY(error);
    memset(stamps + loan->stamp_count, 0, (count - loan->stamp_count) * sizeof *stamps);
    loan->stamps = stamps;
    loan->stamp_count = count;
    return GRADD_OK;
}

static gradd_code reserve(struct lender *lender, struct lent *loan,
                          const Gradd__V1__LoanRequest *request, gradd_error *error) {
    const uint64_t first = request->offset / PAGE_BYTES;
    const uint64_t end = first + request->size / PAGE_BYTES;
    uint64_t bytes = loan->debtor.bytes;
    for (uint64_t page = first; page < end; page++)
        bytes += has_page(loan, page) ? 0 : PAGE_BYTES;
    TRY(reach(loan, end, error));
    TRY(ledger_set(&lender->ledger, &loan->account, loan->uid, bytes, error));
    for (uint64_t page = first; page < end; page++) {
        if (loan->stamps[page] > request->stamp)
            continue;
        punch(loan, page);
        if (fallocate(loan->fd, 0, (off_t)(page * PAGE_BYTES), PAGE_BYTES) != 0) {
            error_set(error, GRADD_RESOURCE_EXHAUSTED, "it cannot take the memory: %m; free some");
            ledger_set(&lender->ledger, &loan->account, loan->uid, loan->debtor.bytes, NULL);
            return GRADD_RESOURCE_EXHAUSTED;
        }
        loan->debtor.bytes += loan->stamps[page] ? 0 : PAGE_BYTES;
        loan->stamps[page] = request->stamp;
    }
    return GRADD_OK;
}

static gradd_code discard(struct lender *lender, struct lent *loan,
                          const Gradd__V1__LoanRequest *request) {
    const uint64_t end = min_u64((request->offset + request->size) / PAGE_BYTES, loan->stamp_count);
    for (uint64_t page = request->offset / PAGE_BYTES; page < end; page++) {
        if (!loan->stamps[page] || loan->stamps[page] > request->stamp)
            continue;
        punch(loan, page);
        loan->stamps[page] = 0;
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
    if (!has_page(loan, page))
        return missing(error);
    if (!answer && loan->stamps[page] > request->stamp)
        return GRADD_OK;
    const ssize_t count =
        answer ? pread(loan->fd, answer->data, request->size, (off_t)request->offset)
               : pwrite(loan->fd, request->data.data, request->size, (off_t)request->offset);
    if (count != (ssize_t)request->size)
        return FAIL(error, GRADD_INTERNAL, "it cannot use its own memory: %m");
    if (answer)
        answer->len = request->size;
    else
        loan->stamps[page] = request->stamp;
    return GRADD_OK;
}

static void commit(struct lender *lender, struct lent *loan,
                   const Gradd__V1__LoanRequest *request) {
    FOR_EACH_LOAN (older, lender)
        if (is_kept_for(older, request->job))
            end_loan(lender, older);
    loan->whole = true;
    memcpy(loan->label, request->data.data, loan->label_size = request->size);
}

static gradd_code check_request(enum relay_kind kind, const Gradd__V1__LoanRequest *request,
                                gradd_error *error) {
    TRY(check_job(request->job, error));
    const uint64_t offset = request->offset;
    const uint64_t size = request->size;
    if (kind == RELAY_FIND)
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
        commit(lender, loan, request);
        return GRADD_OK;
    case RELAY_FIND:
        memcpy(answer->data, loan->label, answer->len = loan->label_size);
        return GRADD_OK;
    default:
        return transfer(loan, request, kind == RELAY_READ ? answer : NULL, error);
    }
}

gradd_code lender_serve(struct lender *lender, enum relay_kind kind,
                        const Gradd__V1__LoanRequest *request, ProtobufCBinaryData *answer,
                        gradd_error *error) {
    TRY(check_request(kind, request, error));
    pthread_mutex_lock(&lender->lock);
    struct lent *loan = find_loan(lender, kind, request);
    gradd_code code = GRADD_OK;
    if (!loan && kind == RELAY_RESERVE && !(request->copy && request->offset))
        code = open_loan(lender, request, &loan, error);
    else if (!loan)
        code = missing(error);
    if (code == GRADD_OK) {
        renew(lender, loan, request->instance, request->node);
        code = serve(lender, loan, kind, request, answer, error);
        if (!loan->debtor.bytes)
            end_loan(lender, loan);
    }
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
