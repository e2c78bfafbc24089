/* What `ckptfs info` shows, as JSON. It names nothing of the machine, since it is also a served file. */
#include "model/model.h"

#include "container/json.h"
#include "transform/adapter/adapter.h"

static cJSON *create_count(uint64_t count)
{
    return json_create_integer((int64_t)count);
}

static cJSON *create_dtype(enum dtype dtype)
{
    return json_create_text(dtype ? dtype_name(dtype, SPELLING_USER) : NULL);
}

static bool add_totals(cJSON *info, const struct model *model, struct error *error)
{
    uint64_t parameters = 0, bytes = 0, from_base = 0, saved[DTYPE_COUNT] = { 0 };
    vector_each (tensor, &model->served->tensors) {
        parameters += (*tensor)->tied_to ? 0 : (*tensor)->values->count;
        bytes += array_bytes((*tensor)->values);
        from_base += (*tensor)->is_from_base;
    }
    vector_each (tensor, &model->trained->tensors)
        saved[(*tensor)->values ? (*tensor)->values->dtype : DTYPE_NONE]++;
    cJSON *dtypes = NULL;
    if (!json_add(info, "dtype", create_dtype(catalog_main_dtype(model->served)), error) ||
        !json_add(info, "saved_dtypes", dtypes = cJSON_CreateObject(), error))
        return false;
    for (enum dtype dtype = DTYPE_COUNT - 1; dtype > DTYPE_NONE; dtype--)
        if (saved[dtype] &&
            !json_add(dtypes, dtype_name(dtype, SPELLING_USER), create_count(saved[dtype]), error))
            return false;
    return json_add(info, "tensor_count", create_count(model->served->tensors.count), error) &&
           json_add(info, "parameters", create_count(parameters), error) &&
           json_add(info, "bytes", create_count(bytes), error) &&
           json_add(info, "base", json_create_text(model->base_folder ? model->base_folder->path : NULL),
                    error) &&
           json_add(info, "tensors_from_base", create_count(from_base), error);
}

static bool add_groups(cJSON *info, const struct catalog *trained, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct {
        uint64_t tensors, parameters;
    } *sizes = arena_array(&scratch, trained->groups.count, sizeof *sizes, error);
    cJSON *groups = NULL, *group;
    if (!sizes || !json_add(info, "param_groups", groups = cJSON_CreateArray(), error))
        return false;
    vector_each (tensor, &trained->tensors)
        if ((size_t)(*tensor)->group < trained->groups.count && !(*tensor)->tied_to && (*tensor)->values) {
            sizes[(*tensor)->group].tensors++;
            sizes[(*tensor)->group].parameters += (*tensor)->values->count;
        }
    for (size_t i = 0; i < trained->groups.count; i++)
        if (!json_append(groups, group = cJSON_CreateObject(), error) ||
            !json_add(group, "tensor_count", create_count(sizes[i].tensors), error) ||
            !json_add(group, "parameters", create_count(sizes[i].parameters), error) ||
            !json_add(group, "settings", cJSON_CreateRaw(trained->groups.items[i]), error))
            return false;
    return true;
}

static bool add_tensors(cJSON *info, const struct catalog *served, struct error *error)
{
    cJSON *tensors = cJSON_CreateArray(), *entry;
    if (!json_add(info, "tensors", tensors, error))
        return false;
    vector_each (each, &served->tensors) {
        const struct tensor *tensor = *each;
        if (!json_append(tensors, entry = cJSON_CreateObject(), error) ||
            !json_add(entry, "name", json_create_text(tensor->name), error) ||
            !json_add(entry, "dtype", create_dtype(tensor->values->dtype), error) ||
            !json_add(entry, "shape", json_create_shape(&tensor->values->shape), error) ||
            (tensor->tied_to && !json_add(entry, "tied_to", json_create_text(tensor->tied_to), error)) ||
            (tensor->is_from_base && !json_add(entry, "from_base", cJSON_CreateTrue(), error)))
            return false;
    }
    return true;
}

static bool add_adapter(cJSON *info, const struct model *model, struct error *error)
{
    const struct adapter *adapter = model->adapter;
    cJSON *entry = adapter ? cJSON_CreateObject() : cJSON_CreateNull();
    return json_add(info, "adapter", entry, error) &&
           (!adapter ||
            (json_add(entry, "method", json_create_text(json_text(adapter->settings, "peft_type")), error) &&
             json_add(entry, "settings", json_create_text(adapter->origin), error) &&
             json_add(entry, "is_folded", cJSON_CreateBool(model->merged != NULL), error)));
}

static bool add_lists(cJSON *info, const struct model *model, struct error *error)
{
    cJSON *files = cJSON_CreateObject(), *notes = NULL;
    if (!json_add(info, "files", files, error) ||
        !json_add(info, "notes", notes = cJSON_CreateArray(), error))
        return false;
    vector_each (file, &model->root->children)
        if ((*file)->kind == NODE_FILE && !json_add(files, (*file)->name, create_count((*file)->size), error))
            return false;
    vector_each (note, &model->served->notes)
        if (!json_append(notes, json_create_text(*note), error))
            return false;
    return true;
}

static bool add_views(cJSON *info, const struct model *model, struct error *error)
{
    cJSON *views = cJSON_CreateObject(), *entry;
    if (!json_add(info, "views", views, error))
        return false;
    vector_each (view, &model->views)
        if (!json_add(views, view->path, entry = cJSON_CreateObject(), error) ||
            !json_add(entry, "available", cJSON_CreateBool(!view->absence), error) ||
            (view->absence && !json_add(entry, "reason", json_create_text(view->absence), error)))
            return false;
    return true;
}

static bool fill(cJSON *info, const struct model *model, bool lists_tensors, struct error *error)
{
    const struct location *location = &model->location;
    const struct catalog *trained = model->trained;
    if (!json_add(info, "run", json_create_text(location->run ? location->run->path : NULL), error) ||
        !trained)
        return !trained && json_get(info, "run");
    const char *shards = location->is_file && location->shards != location->shards->whole
                             ? location->shards->entries.items[0].path
                             : location->shards->path;
    return json_add(info, "checkpoint", json_create_text(location->trail.items[0]->path), error) &&
           json_add(info, "shards", json_create_text(shards), error) &&
           json_add(info, "format", json_create_text(trained->format), error) &&
           json_add(info, "ranks", create_count(trained->ranks), error) &&
           json_add(info, "step",
                    trained->step == NO_STEP ? cJSON_CreateNull() : json_create_integer(trained->step),
                    error) &&
           add_totals(info, model, error) &&
           json_add(info, "config", json_create_text(model->config_origin), error) &&
           json_add(info, "tokenizer", json_create_text(model->tokenizer_origin), error) &&
           add_adapter(info, model, error) && add_groups(info, trained, error) &&
           add_lists(info, model, error) && add_views(info, model, error) &&
           (!lists_tensors || add_tensors(info, model->served, error));
}

cJSON *model_describe(const struct model *model, bool lists_tensors, struct error *error)
{
    cJSON *info = cJSON_CreateObject();
    if (!fill(info, model, lists_tensors, error))
        json_free(&info);
    return info;
}
