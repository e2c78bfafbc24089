#include "base/parallel.h"

#include <pthread.h>
#include <sched.h>

enum { MAX_THREADS = 256, STACK_BYTES = 8 << 20 };

struct crew {
    parallel_job *job;
    void *context;
    size_t count;
    pthread_mutex_t lock;
    size_t next, failed; /* under lock; `failed` is `count` until a job fails */
    struct error *error; /* under lock */
    struct error fault;  /* under lock: one that a job met, even if it went on */
};

static void *work(void *argument)
{
    struct crew *crew = argument;
    struct fault_watch watch;
    fault_watch_start(&watch);
    pthread_mutex_lock(&crew->lock);
    while (crew->next < crew->failed) {
        size_t index = crew->next++;
        struct error error = { 0 };
        pthread_mutex_unlock(&crew->lock);
        bool done = crew->job(crew->context, index, &error);
        pthread_mutex_lock(&crew->lock);
        if (!done && index < crew->failed) {
            crew->failed = index;
            *crew->error = error;
        }
    }
    fault_watch_end(&watch, true, &crew->fault);
    pthread_mutex_unlock(&crew->lock);
    return NULL;
}

bool parallel_run(size_t count, unsigned threads, parallel_job *job, void *context, struct error *error)
{
    struct crew crew = { job, context, count, PTHREAD_MUTEX_INITIALIZER, 0, count, error, { 0 } };
    pthread_t helpers[MAX_THREADS];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);

    /* The caller works too, so a thread that cannot start only costs time. */
    size_t started = 0;
    while (started + 1 < threads && started + 1 < count && started < MAX_THREADS &&
           pthread_create(&helpers[started], &attributes, work, &crew) == 0)
        started++;
    pthread_attr_destroy(&attributes);
    work(&crew);
    while (started)
        pthread_join(helpers[--started], NULL);
    fault_note(&crew.fault);
    return crew.failed == count;
}

unsigned parallel_processors(void)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? (unsigned)CPU_COUNT(&allowed) : 1;
}
