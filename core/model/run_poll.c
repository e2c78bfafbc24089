/* Brings a mounted run's listing up to date with its folder. */
#include "model/run_view.h"

#include "container/json.h"
#include "io/pace.h"

#include <errno.h>
#include <unistd.h>

/* One that fails for good is shown all the same, so that entering it gives the reason. */
static bool is_finished(const struct run_view *view, const struct run_checkpoint *checkpoint)
{
    struct error error = { 0 };
    if (checkpoint->state != RUN_UNPROVEN)
        return checkpoint->state == RUN_WHOLE;
    return run_try_opening(checkpoint->entry->path, &view->options, NULL, &error) ||
           error.kind != ERROR_INCOMPLETE;
}

static struct run_slot *find_unchanged(const struct run_view *view, const struct run_checkpoint *checkpoint)
{
    struct run_slot *slot = map_get(&view->listing.by_name, checkpoint->entry->name);
    if (!slot || slot->is_gone || checkpoint->state == RUN_UNFINISHED)
        return NULL;
    /* A folder's times may move while its files stay, and a new slot would fail whoever is loading this one.
     */
    if (slot->stamp != checkpoint->stamp && slot->is_outlined && slot->digest &&
        slot->digest == folder_digest(slot->path).stamp)
        slot->stamp = checkpoint->stamp;
    return slot->stamp == checkpoint->stamp ? slot : NULL;
}

static bool add_slot(struct run_view *view, struct run_listing *listing, struct run_slot *slot, bool is_new,
                     struct error *error)
{
    bool is_added = vector_push(&listing->arena, &listing->slots, slot, error);
    pthread_mutex_lock(&view->lock);
    slot->references += is_added;
    if (is_new) {
        slot->next = view->slots;
        view->slots = slot;
    }
    pthread_mutex_unlock(&view->lock);
    return is_added && map_put(&listing->by_name, &listing->arena, slot->folder.node.name, slot, error);
}

static void find_targets(struct run_view *view, const struct run_survey *survey, struct run_listing *listing)
{
    struct error ignored; /* only Trainer records a best checkpoint */
    const struct run_checkpoint *latest = run_survey_latest(survey);
    if (!latest)
        return;
    if (!view->state || view->state_stamp != latest->stamp) {
        json_free(&view->state);
        view->state = run_load_state(latest, &ignored);
        view->state_stamp = latest->stamp;
        cJSON_DeleteItemFromObjectCaseSensitive(view->state, "log_history");
    }
    const struct run_checkpoint *best = run_survey_best(survey, view->state);
    listing->targets[RUN_LATEST] = map_get(&listing->by_name, latest->entry->name);
    listing->targets[RUN_BEST] = best ? map_get(&listing->by_name, best->entry->name) : NULL;
}

static bool fill_listing(struct run_view *view, struct run_survey *survey, struct run_listing *listing,
                         struct error *error)
{
    vector_each (checkpoint, &survey->checkpoints) {
        struct run_slot *known = find_unchanged(view, checkpoint);
        if (!known && !is_finished(view, checkpoint)) {
            checkpoint->state = RUN_UNFINISHED;
            continue;
        }
        struct run_slot *slot = known ? known : run_slot_new(checkpoint, &view->root, error);
        if (!slot || !add_slot(view, listing, slot, !known, error))
            return false;
    }
    find_targets(view, survey, listing);
    return true;
}

/* Lets go of `dropped`, whose slots are gone unless the view's listing has them too. Needs the lock.
 * Returns whether any is gone. */
static bool drop_listing(struct run_view *view, struct run_listing *dropped)
{
    bool is_any_gone = false;
    vector_each (slot, &dropped->slots) {
        (*slot)->references--;
        if (map_get(&view->listing.by_name, (*slot)->folder.node.name) != *slot)
            (*slot)->is_gone = is_any_gone = true;
    }
    arena_destroy(&dropped->arena);
    return is_any_gone;
}

static bool replace_listing(struct run_view *view, struct run_survey *survey, struct error *error)
{
    struct run_listing fresh = { 0 };
    bool is_filled = fill_listing(view, survey, &fresh, error);
    pthread_mutex_lock(&view->lock);
    struct run_listing dropped = is_filled ? view->listing : fresh;
    if (is_filled)
        view->listing = fresh;
    bool is_any_gone = drop_listing(view, &dropped);
    pthread_mutex_unlock(&view->lock);
    if (is_any_gone)
        run_janitor_wake(view);
    return is_filled;
}

static bool poll_now(struct run_view *view, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct run_survey survey = { 0 };
    if (access(view->path, F_OK) != 0 && errno == ENOENT)
        return replace_listing(view, &survey, error);
    const struct folder *folder = folder_open(view->path, &scratch, error);
    return folder && run_survey(folder, &survey, &scratch, error) &&
           (survey.is_in_flux || replace_listing(view, &survey, error));
}

bool run_poll(struct run_view *view, bool is_urgent, struct error *error)
{
    bool is_good = true;
    pthread_mutex_lock(&view->polling);
    double start = pace_now();
    if (is_urgent || start >= view->next_poll_at) {
        is_good = poll_now(view, error);
        view->next_poll_at = pace_next(start);
    }
    pthread_mutex_unlock(&view->polling);
    return is_good;
}
