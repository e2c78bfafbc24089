/* Gives back what a mounted run no longer needs. An open checkpoint also keeps its disk space after the
 * trainer deletes it, so while any is open, the run is polled even if nobody asks. */
#include "model/run_view.h"

#include "io/pace.h"

#include <malloc.h>
#include <signal.h>

enum { ROUND_SECONDS = 1, IDLE_SECONDS = 10, MOST_IDLE = 4 };

struct census {
    size_t open, idle;
    struct run_slot *stalest; /* of the idle ones; one that is gone comes first */
};

static double last_use(const struct run_slot *slot)
{
    return slot->is_gone ? 0 : slot->used_at;
}

static struct census take_census(const struct run_view *view)
{
    struct census census = { 0 };
    for (struct run_slot *slot = view->slots; slot; slot = slot->next) {
        if (slot->used_at == 0)
            continue;
        census.open++;
        if (slot->readers || slot->is_opening)
            continue;
        census.idle++;
        if (!census.stalest || last_use(slot) < last_use(census.stalest))
            census.stalest = slot;
    }
    return census;
}

/* Lets go of the lock meanwhile. Only this thread frees slots, so none can vanish under it. */
static bool close_one_idle(struct run_view *view)
{
    struct census census = take_census(view);
    struct run_slot *slot = census.stalest;
    if (!slot || (census.idle <= MOST_IDLE && !slot->is_gone && pace_now() - slot->used_at < IDLE_SECONDS))
        return false;
    pthread_mutex_unlock(&view->lock);
    bool is_closed = run_slot_close(slot);
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    pthread_mutex_lock(&view->lock);
    return is_closed;
}

static void free_unreferenced(struct run_view *view)
{
    for (struct run_slot **place = &view->slots, *slot; (slot = *place);)
        if (slot->references || slot->used_at != 0) {
            place = &slot->next;
        } else {
            *place = slot->next;
            run_slot_free(slot);
        }
}

/* Lets go of the lock meanwhile. */
static void rest(struct run_view *view, double *next_round_at)
{
    struct timespec until;
    struct error ignored;
    if (!take_census(view).open) {
        pthread_cond_wait(&view->wakes_janitor, &view->lock);
        return;
    }
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += ROUND_SECONDS;
    pthread_cond_timedwait(&view->wakes_janitor, &view->lock, &until);
    if (view->is_closing || pace_now() < *next_round_at)
        return;
    *next_round_at = pace_now() + ROUND_SECONDS;
    pthread_mutex_unlock(&view->lock);
    run_poll(view, false, &ignored);
    pthread_mutex_lock(&view->lock);
}

static void *run_janitor(void *argument)
{
    struct run_view *view = argument;
    double next_round_at = pace_now() + ROUND_SECONDS;
    sigset_t all; /* the signal that ends a mount must reach the thread that waits for it */
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    pthread_mutex_lock(&view->lock);
    while (!view->is_closing) {
        if (close_one_idle(view))
            continue;
        run_holds_expire(&view->holds);
        free_unreferenced(view);
        if (!view->is_closing)
            rest(view, &next_round_at);
    }
    pthread_mutex_unlock(&view->lock);
    return NULL;
}

void run_janitor_wake(struct run_view *view)
{
    pthread_mutex_lock(&view->lock);
    if (!view->has_janitor)
        view->has_janitor = pthread_create(&view->janitor, NULL, run_janitor, view) == 0;
    pthread_cond_signal(&view->wakes_janitor);
    pthread_mutex_unlock(&view->lock);
}

void run_janitor_stop(struct run_view *view)
{
    pthread_mutex_lock(&view->lock);
    view->is_closing = true;
    pthread_cond_signal(&view->wakes_janitor);
    pthread_mutex_unlock(&view->lock);
    if (view->has_janitor)
        pthread_join(view->janitor, NULL);
}
