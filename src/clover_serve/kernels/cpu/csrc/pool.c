// The thread pool.
//
// A job waits for its items, never for a thread: a worker that is asleep or has lost its core claims nothing
// and delays nobody.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "ahead.h"

// Long enough to bridge the Python between two kernels, where waking a thread would cost more.
#define SPIN_NANOSECONDS 2000000
#define STEPS_BETWEEN_YIELDS 4
#define STACK_BYTES (4 << 20)

static pthread_mutex_t one_job = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER, finished = PTHREAD_COND_INITIALIZER;
static atomic_int threads = 1, sleepers;

// The job can be read only by a thread that holds one of its items, which keeps it from being replaced.
static Task *current_task;
static const void *current_job;
static int current_count;
static _Alignas(128) atomic_int unclaimed;
static _Alignas(128) atomic_int unfinished;

static long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

typedef struct {
    int first, end;
} Run;

// Takes some neighbouring items, if more than `spare` are left. Long runs stream best from memory, and short ones
// finish together, so they shrink as the job does.
static Run claim(int spare) {
    for (int left = atomic_load(&unclaimed); left > spare;) {
        int taken = CEIL_DIV(left, 2 * threads);
        if (atomic_compare_exchange_weak(&unclaimed, &left, left - taken))
            return (Run){current_count - left, current_count - left + taken};
    }
    return (Run){NO_ITEM, NO_ITEM};
}

// Returns whether this thread finished the job.
static bool run_items(void) {
    int done = 0;
    for (Run run = claim(0); run.first != NO_ITEM; done++) {
        int item = run.first++;
        if (run.first == run.end) run = claim(threads - 1);  // the last few are left for whoever is free first
        current_task(current_job, item, run.first);
        if (run.first == NO_ITEM) run = claim(0);
    }
    return done && atomic_fetch_sub(&unfinished, done) == done;
}

static void wake(pthread_cond_t *condition) {
    pthread_mutex_lock(&sleep_lock);
    pthread_cond_broadcast(condition);
    pthread_mutex_unlock(&sleep_lock);
}

static void *worker(void *unused) {
    for (;;) {
        if (run_items()) wake(&finished);
        // Yielding hands the core to MLX's own thread whenever that has work.
        for (long long until = nanoseconds() + SPIN_NANOSECONDS; !unclaimed && nanoseconds() < until;) {
            for (int step = 0; step < STEPS_BETWEEN_YIELDS && !unclaimed && read_ahead(); step++) continue;
            if (!unclaimed) sched_yield();
        }
        if (unclaimed) continue;
        pthread_mutex_lock(&sleep_lock);
        sleepers++;
        if (!unclaimed) pthread_cond_wait(&posted, &sleep_lock);
        sleepers--;
        pthread_mutex_unlock(&sleep_lock);
    }
    return NULL;
}

void share_work(Task *task, const void *job, int count) {
    if (count <= 1 || threads == 1) {
        for (int item = 0; item < count; item++) task(job, item, item + 1 < count ? item + 1 : NO_ITEM);
        return;
    }
    pthread_mutex_lock(&one_job);
    current_task = task, current_job = job, current_count = count;
    unfinished = count;
    unclaimed = count;
    if (sleepers) wake(&posted);
    run_items();
    // The caller does not yield: on a shared core that would cost it a whole time slice.
    for (long long until = nanoseconds() + SPIN_NANOSECONDS; unfinished && nanoseconds() < until;) continue;
    if (unfinished) {
        pthread_mutex_lock(&sleep_lock);
        while (unfinished) pthread_cond_wait(&finished, &sleep_lock);
        pthread_mutex_unlock(&sleep_lock);
    }
    pthread_mutex_unlock(&one_job);
}

EXPORT int thread_count(void) { return threads; }

// Grows the pool to `wanted` threads, the caller included, or as far as the system allows.
EXPORT void start_threads(int wanted) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    // Workers inherit a full mask, so signals go to the threads that handle them.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_mutex_lock(&one_job);
    for (pthread_t thread; threads < wanted && !pthread_create(&thread, &attributes, worker, NULL);)
        threads++;
    pthread_mutex_unlock(&one_job);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}
