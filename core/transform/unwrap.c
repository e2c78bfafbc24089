#include "transform/transform.h"

#include "base/text.h"

static bool check_real(const struct tensor *tensor, struct error *error)
{
    if (text_ends_with(tensor->name, "_flat_param") || text_ends_with(tensor->name, "flat_param_0")) {
        error_set(error, ERROR_UNSUPPORTED, "%s is a flattened FSDP unit, and not a parameter", tensor->name);
        return error_hint(error, "Name the folder that holds every rank's pytorch_model_fsdp_rank*.bin.");
    }
    /* A weight that is empty by design has two dimensions, or is one that an optimizer lists. */
    if (tensor->values && !tensor->is_own_parameter && text_ends_with(tensor->name, ".weight") &&
        shape_equals(&tensor->values->shape, SHAPE(0))) {
        error_set(error, ERROR_UNSUPPORTED,
                  "%s is an empty placeholder, as ZeRO-3 leaves when it does not gather", tensor->name);
        return error_hint(
            error,
            "The weights are in the checkpoint's global_step* folder. Name the folder that holds that one.");
    }
    return true;
}

static bool all_start_with(const struct catalog *catalog, const char *prefix)
{
    vector_each (tensor, &catalog->tensors)
        if (!text_after((*tensor)->name, prefix))
            return false;
    return true;
}

/* A prefix ends where a part of the name does. */
static const char *after_prefix(const char *name, const char *prefix)
{
    const char *rest = text_after(name, prefix);
    return text_ends_with(prefix, ".") ? rest : text_after(rest, ".");
}

bool transform_strip_prefix(struct catalog *catalog, const char *prefix, struct error *error)
{
    size_t stripped = 0;
    vector_each (tensor, &catalog->tensors) {
        const char *rest = after_prefix((*tensor)->name, prefix);
        stripped += rest != NULL;
        (*tensor)->name = rest ? rest : (*tensor)->name;
    }
    if (!stripped) {
        error_set(error, ERROR_USAGE, "no tensor's name starts with %s", prefix);
        return error_hint(error, "`ckptfs info --tensors --names trained` lists the names.");
    }
    /* A copy of a catalog shares this list with its original. */
    text_list modules = { 0 };
    vector_each (path, &catalog->modules) {
        const char *rest = after_prefix(*path, prefix);
        if (!vector_push(catalog->arena, &modules, rest ? rest : "", error))
            return false;
    }
    catalog->modules = modules;
    return catalog_reindex(catalog, error) || error_prefix(error, "without the prefix %s", prefix);
}

bool transform_unwrap(struct catalog *catalog, struct error *error)
{
    static const char wrapper[] = "module.";
    if (!catalog->tensors.count && !catalog->omits_frozen)
        return error_set(error, ERROR_UNSUPPORTED, "holds no tensors");
    vector_each (tensor, &catalog->tensors)
        if (!check_real(*tensor, error))
            return false;
    while (catalog->tensors.count && all_start_with(catalog, wrapper))
        if (!transform_strip_prefix(catalog, wrapper, error))
            return false;
    return true;
}
