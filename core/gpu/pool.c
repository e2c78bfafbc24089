#include "gpu/pool.h"

#include "gpu/lane.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Sixteen threads that read from the page cache fill the bus. */
enum { DEFAULT_MEMORY_BYTES = 512 << 20, MOST_LANES = 16, MOST_LANE_BYTES = 256 << 20 };

struct berth {
    struct lane lane;
    bool is_made, is_lent, is_refused; /* refused: there was no room to make it */
    pthread_t last_user;
};

struct gpu {
    struct gpu_settings settings;
    pid_t process; /* a forked child has neither the device nor the pinned memory */
    char name[sizeof(struct gpu_facts) + 32];
    uint64_t lane_bytes;
    size_t berth_count;
    struct gpu *next; /* this and `users` are under the registry's lock */
    unsigned users;

    pthread_mutex_t lock; /* guards what follows, except a lent berth's lane */
    pthread_cond_t has_changed;
    const char *failure;
    struct berth berths[MOST_LANES];
};

static struct {
    pthread_mutex_t lock;
    struct gpu *first;
} registry = { PTHREAD_MUTEX_INITIALIZER, NULL };

static bool report(unsigned index, const char *failure, struct error *error)
{
    error_set(error, ERROR_SYSTEM, "cuda:%u cannot be used: %s", index, failure);
    return error_hint(error, "nvidia-smi lists the GPUs, and CUDA_VISIBLE_DEVICES may hide some. To work in "
                             "the host's memory without one, use --device cpu.");
}

/* The driver starts threads, which inherit the mask. A signal must reach a thread that acts on it. */
static const char *open_without_signals(unsigned index, struct gpu_facts *facts)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &previous);
    const char *failure = gpu_runtime.open(index, facts);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return failure;
}

static struct gpu *new_gpu(const struct gpu_settings *settings, struct error *error)
{
    uint64_t budget = settings->memory_bytes ? settings->memory_bytes : DEFAULT_MEMORY_BYTES;
    if (budget < LANE_LEAST_BYTES)
        return error_null(error, ERROR_USAGE, "--gpu-memory must be %dKiB or more", LANE_LEAST_BYTES >> 10);
    struct gpu_facts facts;
    const char *failure = open_without_signals(settings->index, &facts);
    if (failure) {
        report(settings->index, failure, error);
        return NULL;
    }
    struct gpu *gpu = malloc(sizeof *gpu);
    if (!gpu)
        return error_null_no_memory(error);
    /* Whatever else runs on the GPU keeps most of the room that it has left. */
    budget = max_u64(min_u64(budget, facts.free_bytes / 4), LANE_LEAST_BYTES);
    size_t lanes = max_u64(min_u64(min_u64(settings->threads, MOST_LANES), budget / LANE_LEAST_BYTES), 1);
    *gpu = (struct gpu){ .settings = *settings,
                         .process = getpid(),
                         .lane_bytes = min_u64(budget / lanes, MOST_LANE_BYTES),
                         .berth_count = lanes,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .has_changed = PTHREAD_COND_INITIALIZER };
    snprintf(gpu->name, sizeof gpu->name, "cuda:%u (%s)", settings->index, facts.name);
    return gpu;
}

static bool can_share(const struct gpu *gpu, const struct gpu_settings *settings)
{
    return gpu->process == getpid() && gpu->settings.index == settings->index &&
           gpu->settings.threads == settings->threads && gpu->settings.memory_bytes == settings->memory_bytes;
}

static struct gpu *join_or_add(const struct gpu_settings *settings, struct error *error)
{
    pthread_mutex_lock(&registry.lock);
    struct gpu **link = &registry.first;
    while (*link && !can_share(*link, settings))
        link = &(*link)->next;
    struct gpu *gpu = *link ? *link : (*link = new_gpu(settings, error));
    if (gpu)
        gpu->users++;
    pthread_mutex_unlock(&registry.lock);
    return gpu;
}

struct gpu *gpu_open(const struct gpu_settings *settings, struct error *error)
{
    struct gpu *gpu = join_or_add(settings, error);
    struct loan trial; /* a GPU without room for one lane is of no use */
    if (!gpu || (gpu_borrow(gpu, &trial, error) && gpu_give_back(&trial, error)))
        return gpu;
    gpu_close(gpu);
    return NULL;
}

void gpu_close(struct gpu *gpu)
{
    if (!gpu || gpu->process != getpid())
        return;
    pthread_mutex_lock(&registry.lock);
    bool is_last = !--gpu->users;
    struct gpu **link = &registry.first;
    while (*link != gpu)
        link = &(*link)->next;
    if (is_last)
        *link = gpu->next;
    pthread_mutex_unlock(&registry.lock);
    if (!is_last)
        return;
    void *previous;
    if (!gpu_runtime.enter(gpu->settings.index, &previous)) {
        for (size_t i = 0; i < gpu->berth_count; i++)
            if (gpu->berths[i].is_made)
                lane_destroy(&gpu->berths[i].lane);
        gpu_runtime.leave(previous);
    }
    free(gpu);
}

const char *gpu_name(const struct gpu *gpu)
{
    return gpu->name;
}

/* A thread's last lane still holds its adapter's factor, and any lane that is made saves making one. */
static int preference(const struct berth *berth)
{
    return berth->is_made ? 1 + (pthread_equal(berth->last_user, pthread_self()) != 0) : 0;
}

static struct berth *claim_berth(struct gpu *gpu, const char **failure)
{
    struct berth *best = NULL;
    pthread_mutex_lock(&gpu->lock);
    while (!(*failure = gpu->failure)) {
        for (struct berth *berth = gpu->berths; berth < gpu->berths + gpu->berth_count; berth++)
            if (!berth->is_lent && !berth->is_refused && (!best || preference(berth) > preference(best)))
                best = berth;
        if (best) {
            best->is_lent = true;
            best->last_user = pthread_self();
            break;
        }
        pthread_cond_wait(&gpu->has_changed, &gpu->lock);
    }
    pthread_mutex_unlock(&gpu->lock);
    return best;
}

/* A lane that could not be made only leaves the work to the others. Returns why, if there are none: memory
 * may be free at a later try. */
static const char *release_berth(struct gpu *gpu, struct berth *berth, bool is_made)
{
    const char *failure = berth->lane.failure;
    pthread_mutex_lock(&gpu->lock);
    berth->is_lent = false;
    berth->is_made = is_made;
    if (is_made && !gpu->failure)
        gpu->failure = failure;
    for (const struct berth *other = gpu->berths; !is_made && other < gpu->berths + gpu->berth_count; other++)
        berth->is_refused |= other->is_made || other->is_lent;
    failure = berth->is_refused ? NULL : failure;
    pthread_cond_broadcast(&gpu->has_changed);
    pthread_mutex_unlock(&gpu->lock);
    return failure;
}

bool gpu_borrow(struct gpu *gpu, struct loan *loan, struct error *error)
{
    unsigned index = gpu->settings.index;
    *loan = (struct loan){ .gpu = gpu };
    const char *failure = gpu->process == getpid() ? gpu_runtime.enter(index, &loan->previous_device)
                                                   : "CUDA was started before this process forked";
    if (failure)
        return report(index, failure, error);
    for (struct berth *berth; !failure && (berth = claim_berth(gpu, &failure));) {
        if (berth->is_made || lane_init(&berth->lane, gpu->lane_bytes)) {
            loan->lane = &berth->lane;
            return true;
        }
        failure = release_berth(gpu, berth, false);
    }
    gpu_runtime.leave(loan->previous_device);
    return report(index, failure, error);
}

bool gpu_give_back(const struct loan *loan, struct error *error)
{
    const char *failure = release_berth(loan->gpu, (struct berth *)loan->lane, true);
    gpu_runtime.leave(loan->previous_device);
    return !failure || report(loan->gpu->settings.index, failure, error);
}

bool gpu_owns(const struct loan *loan, const void *memory, uint64_t size)
{
    unsigned index = loan->gpu->settings.index;
    return gpu_runtime.owns(index, (uintptr_t)memory) &&
           gpu_runtime.owns(index, (uintptr_t)memory + size - 1);
}
