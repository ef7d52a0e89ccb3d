#include "client/lib/forks.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/util.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static struct guarded_socket *sockets;
static struct guarded_memory *memories;
static bool in_child;

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork_in_parent(void) { pthread_mutex_unlock(&lock); }

static void after_fork_in_child(void) {
    in_child = true;
    AUTO_CLOSE const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (; sockets; sockets = sockets->next) {
        struct stat info;
        if (fstat(sockets->grpc_fd, &info) == 0 && S_ISSOCK(info.st_mode) &&
            info.st_ino == sockets->inode)
            dup3(null, sockets->grpc_fd, O_CLOEXEC);
        dup3(null, sockets->own_fd, O_CLOEXEC);
    }
    for (int overlays = 0; overlays < 2; overlays++) {
        for (struct guarded_memory *memory = memories; memory; memory = memory->next) {
            if (memory->overlay == overlays)
                (void)mmap(memory->base, memory->span.size, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, memory->fd,
                           (off_t)memory->span.offset);
            memory->link = NULL;
        }
    }
    memories = NULL;
    pthread_mutex_unlock(&lock);
}

static void install(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

void forks_guard(struct guarded_socket *socket) {
    pthread_once(&once, install);
    struct stat info;
    socket->inode = fstat(socket->own_fd, &info) == 0 ? info.st_ino : 0;
    pthread_mutex_lock(&lock);
    socket->next = sockets;
    sockets = socket;
    pthread_mutex_unlock(&lock);
}

void forks_forget(struct guarded_socket *socket) {
    pthread_mutex_lock(&lock);
    struct guarded_socket **link = &sockets;
    while (*link != socket)
        link = &(*link)->next;
    *link = socket->next;
    pthread_mutex_unlock(&lock);
}

void forks_guard_memory(struct guarded_memory *memory) {
    pthread_mutex_lock(&lock);
    memory->next = memories;
    memory->link = &memories;
    if (memories)
        memories->link = &memory->next;
    memories = memory;
    pthread_mutex_unlock(&lock);
}

void forks_forget_memory(struct guarded_memory *memory) {
    pthread_mutex_lock(&lock);
    if (memory->link) {
        *memory->link = memory->next;
        if (memory->next)
            memory->next->link = memory->link;
    }
    memory->link = NULL;
    pthread_mutex_unlock(&lock);
}

bool forks_in_child(void) { return in_child; }

gradd_code forks_check(gradd_error *error) {
    if (in_child)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "this process was forked from one that uses gradd, so it cannot talk to the "
                    "daemon; start it with exec (in Python, the \"spawn\" start method)");
    return GRADD_OK;
}
