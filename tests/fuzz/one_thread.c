/* Starting a thread under a sanitizer costs more than opening a small checkpoint, and makes runs differ. */
#include "base/parallel.h"

bool real_parallel_run(size_t count, unsigned threads, parallel_job *job, void *context,
                       struct error *error) __asm__("__real_parallel_run");
bool run_on_one_thread(size_t count, unsigned threads, parallel_job *job, void *context,
                       struct error *error) __asm__("__wrap_parallel_run");

bool run_on_one_thread(size_t count, unsigned threads, parallel_job *job, void *context, struct error *error)
{
    (void)threads;
    return real_parallel_run(count, 1, job, context, error);
}
