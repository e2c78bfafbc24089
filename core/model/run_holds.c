#include "model/run_holds.h"

#include "base/text.h"
#include "io/pace.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>

/* How long a link stays put for a process that has only followed it, for one that has read through it, and
 * for one that is between two shards. */
enum { GLANCE_SECONDS = 1, READING_SECONDS = 5, PARTWAY_SECONDS = 600 };

struct run_hold {
    pid_t process;
    struct run_slot *slot;
    bool came_by[RUN_LINK_COUNT], has_read;
    size_t open_files, open_weights;
    double until;
    const struct run_node *shard_folder; /* the last that it took a shard from */
    bool *has_taken;                     /* for each of that folder's children */
    struct run_hold *next;
};

static bool is_shard(const struct node *file)
{
    return text_match(file->name, "*-#-of-#.*", NULL);
}

static bool is_weights(const struct node *file)
{
    static const char *const kinds[] = { "*.safetensors", "*.pt", "*.bin", "*.distcp", NULL };
    return text_match_any(file->name, kinds);
}

/* Whether it has opened some of a model's shards, but not all. */
static bool is_partway(const struct run_hold *hold)
{
    if (!hold->open_weights && pace_now() > hold->until + PARTWAY_SECONDS)
        return false;
    for (size_t i = 0; hold->has_taken && i < hold->shard_folder->node.children.count; i++)
        if (!hold->has_taken[i] && is_shard(hold->shard_folder->node.children.items[i]))
            return kill(hold->process, 0) == 0 || errno == EPERM;
    return false;
}

static bool is_binding(const struct run_hold *hold)
{
    const struct run_slot *slot = hold->slot;
    if (is_partway(hold))
        return true;
    return !slot->is_gone && (hold->open_weights || slot->is_opening || pace_now() < hold->until);
}

static void forget_shards(struct run_hold *hold)
{
    free(hold->has_taken);
    hold->has_taken = NULL;
}

static void remove_hold(struct run_hold **place)
{
    struct run_hold *hold = *place;
    *place = hold->next;
    hold->slot->references--;
    forget_shards(hold);
    free(hold);
}

void run_holds_expire(struct run_holds *holds)
{
    for (struct run_hold **place = &holds->first; *place;)
        if ((*place)->open_files || is_binding(*place))
            place = &(*place)->next;
        else
            remove_hold(place);
}

void run_holds_destroy(struct run_holds *holds)
{
    while (holds->first)
        remove_hold(&holds->first);
}

static struct run_hold *find_or_add(struct run_holds *holds, pid_t process, struct run_slot *slot)
{
    for (struct run_hold *hold = holds->first; hold; hold = hold->next)
        if (hold->process == process && hold->slot == slot)
            return hold;
    struct run_hold *hold = malloc(sizeof *hold);
    if (!hold)
        return NULL;
    *hold = (struct run_hold){ .process = process, .slot = slot, .next = holds->first };
    slot->references++;
    return holds->first = hold;
}

static void extend(struct run_hold *hold, double seconds)
{
    double until = pace_now() + seconds;
    hold->until = until > hold->until ? until : hold->until;
}

struct run_slot *run_holds_follow(struct run_holds *holds, pid_t process, enum run_link link,
                                  struct run_slot *current)
{
    for (struct run_hold *hold = holds->first; hold; hold = hold->next) {
        if (hold->process != process || !hold->came_by[link] || hold->slot == current)
            continue;
        if (is_binding(hold))
            return hold->slot;
        hold->came_by[link] = false;
    }
    struct run_hold *hold = find_or_add(holds, process, current);
    if (!hold)
        return NULL;
    hold->came_by[link] = true;
    extend(hold, GLANCE_SECONDS);
    return current;
}

/* It refuses once, which ends that load, and lets the next start afresh. */
static bool check_same_save(struct run_holds *holds, pid_t process, const struct run_slot *slot,
                            struct error *error)
{
    for (struct run_hold *hold = holds->first; hold; hold = hold->next)
        if (hold->process == process && hold->slot != slot && text_equals(hold->slot->path, slot->path) &&
            is_partway(hold)) {
            forget_shards(hold);
            return error_set(error, ERROR_INCOMPLETE, "%s: was saved again while process %d read its shards",
                             slot->path, process);
        }
    return true;
}

/* A shard that is opened after all have been begins another pass over them. */
static bool take_shard(struct run_hold *hold, const struct run_node *file)
{
    if (!file->parent)
        return false;
    const struct node *folder = &file->parent->node;
    if (hold->shard_folder != file->parent || !is_partway(hold)) {
        forget_shards(hold);
        hold->shard_folder = file->parent;
        hold->has_taken = calloc(folder->children.count, sizeof *hold->has_taken);
    }
    for (size_t i = 0; hold->has_taken && i < folder->children.count; i++)
        hold->has_taken[i] |= folder->children.items[i] == &file->node;
    return hold->has_taken != NULL;
}

struct run_hold *run_holds_open(struct run_holds *holds, pid_t process, const struct run_node *file,
                                struct error *error)
{
    if (is_shard(&file->node) && !check_same_save(holds, process, file->slot, error))
        return NULL;
    struct run_hold *hold = find_or_add(holds, process, file->slot);
    if (!hold || (is_shard(&file->node) && !take_shard(hold, file)))
        return error_null_no_memory(error);
    /* Only the first small file counts, or a process that polls one would never see a link move. */
    if (!hold->has_read)
        extend(hold, READING_SECONDS);
    hold->has_read = true;
    hold->open_files++;
    hold->open_weights += is_weights(&file->node);
    return hold;
}

void run_hold_close(struct run_hold *hold, const struct run_node *file)
{
    hold->open_files--;
    if (is_weights(&file->node)) {
        hold->open_weights--;
        extend(hold, READING_SECONDS);
    }
}
