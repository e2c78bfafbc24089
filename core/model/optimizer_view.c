/* One file for each of the optimizer's moments, under the trained names. Where the files' tensors are
 * listed together, each has the moment's name after its own. */
#include "model/views.h"

#include "catalog/parameter_state.h"
#include "view/weights.h"

bool view_check_state(const struct model *model, struct error *error)
{
    if (!catalog_read_state(model->trained, error))
        return false;
    if (model->trained->state_lost)
        return error_set(error, ERROR_UNSUPPORTED, "%s", model->trained->state_lost);
    vector_each (tensor, &model->trained->tensors)
        if ((*tensor)->state && (*tensor)->state->moments.count)
            return true;
    return error_set(error, ERROR_UNSUPPORTED,
                     "holds no optimizer state that is tied to the parameters' names");
}

static bool add_moment(struct model *model, struct view_request *request, const char *name,
                       struct error *error)
{
    struct catalog *moments = catalog_new(&model->arena, error), *cast;
    if (!moments)
        return false;
    vector_each (tensor, &model->trained->tensors) {
        const struct array *values = (*tensor)->tied_to ? NULL : tensor_moment(*tensor, name);
        if (values && !catalog_add(moments, (*tensor)->name, values, error))
            return false;
    }
    if (!(cast = view_cast(request, moments, error)))
        return false;
    vector_each (moment, &cast->tensors) {
        const char *shown = arena_format(&model->arena, error, "%s.%s", (*moment)->name, name);
        if (!shown || !catalog_add_like(request->shown, shown, *moment, error))
            return false;
    }
    return weights_add(request->folder, name, cast->tensors.items, cast->tensors.count,
                       view_max_shard_bytes(model), &model->arena, error);
}

bool view_optimizer(struct model *model, struct view_request *request, struct error *error)
{
    enum { MAX_FILES = 64 };
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct map added = { 0 };
    if (!view_check_state(model, error) || !(request->shown = catalog_new(&model->arena, error)))
        return false;
    vector_each (tensor, &model->trained->tensors)
        for (size_t i = 0; (*tensor)->state && i < (*tensor)->state->moments.count; i++) {
            const char *name = (*tensor)->state->moments.items[i].name;
            if (map_get(&added, name))
                continue;
            if (added.count == MAX_FILES)
                return error_set(error, ERROR_UNSUPPORTED, "its optimizer has more than %d kinds of state",
                                 MAX_FILES);
            if (!map_put(&added, &scratch, name, name, error) || !add_moment(model, request, name, error))
                return false;
        }
    return true;
}
