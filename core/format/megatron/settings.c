#include "format/megatron/settings.h"

#include "base/text.h"
#include "container/yaml_file.h"
#include "io/path.h"

#include <string.h>

/* A pickle can share one large value among many keys. Of lists, only the start is ever needed. */
enum { MAX_ARGUMENTS = 8192, MAX_TEXT_BYTES = 4096, LIST_ITEMS_KEPT = 2 };

/* Older arguments, and the names of Core's and Bridge's classes. */
static const char *const other_names[][2] = {
    { "layernorm_epsilon", "norm_epsilon" },
    { "layernorm_zero_centered_gamma", "apply_layernorm_1p" },
    { "num_experts", "num_moe_experts" },
    { "swiglu", "gated_linear_unit" },
    { "max_position_embeddings", "seq_length" },
    { "use_rope_scaling", "rope_scaling" },
    { "rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor" },
    { "fp8_param_gather", "fp8_param" },
};

void settings_destroy(struct settings *settings)
{
    json_free(&settings->root);
}

static bool is_short(const char *text)
{
    return text && strnlen(text, MAX_TEXT_BYTES) < MAX_TEXT_BYTES;
}

static cJSON *convert_item(const struct value *value)
{
    switch (value ? value->kind : VALUE_NONE) {
    case VALUE_NONE:
        return cJSON_CreateNull();
    case VALUE_BOOL:
        return cJSON_CreateBool(value->integer != 0);
    case VALUE_INTEGER:
        return json_create_integer(value->integer);
    case VALUE_REAL:
        return json_create_real(value->real);
    default: {
        const char *text = value_class(value) ? value_class(value) : value_text(value);
        return json_create_text(is_short(text) ? text : "?");
    }
    }
}

static cJSON *convert_argument(const struct value *value, struct error *error)
{
    if (!value_is_list(value))
        return convert_item(value);
    cJSON *list = cJSON_CreateArray();
    for (size_t i = 0; list && i < min_u64(value_length(value), LIST_ITEMS_KEPT); i++)
        if (!json_append(list, convert_item(value_at(value, i)), error))
            json_free(&list);
    return list;
}

bool settings_from_arguments(struct settings *settings, const struct value *arguments, const char *origin,
                             struct error *error)
{
    const struct value *dict = value_is_dict(arguments) ? arguments : value_state(arguments);
    if (!value_pairs(dict) || value_pairs(dict) > MAX_ARGUMENTS)
        return error_set(error, ERROR_UNSUPPORTED, "its args are not those of Megatron-LM");
    cJSON *root = cJSON_CreateObject();
    *settings = (struct settings){ SETTINGS_ARGUMENTS, origin, root, { root } };
    for (size_t i = 0; i < value_pairs(dict); i++) {
        const char *key = value_text(value_key(dict, i));
        if (is_short(key) && !json_add(root, key, convert_argument(value_item(dict, i), error), error))
            return false;
    }
    return true;
}

bool settings_agree(const struct settings *settings, const struct value *arguments, const char *key)
{
    struct error ignored;
    const cJSON *ours = json_get(settings->root, key);
    CLEANUP(json_free) cJSON *theirs = convert_argument(value_get(arguments, key), &ignored);
    if (!theirs) /* the open then fails for that, and not for a disagreement */
        error_record_no_memory(&ignored);
    return ours ? cJSON_Compare(ours, theirs, true) : cJSON_IsNull(theirs);
}

static bool read_bridge(struct settings *settings, struct loader *loader, const char *path)
{
    cJSON *root = yaml_file_load(loader->files, path, loader->error);
    const cJSON *model = json_get(root, "model");
    /* A provider has every setting itself; a builder's config nests those of the layers. */
    *settings =
        (struct settings){ SETTINGS_BRIDGE,
                           path,
                           root,
                           { model, json_get(model, "transformer"),
                             json_get(model, "extra_checkpoint_metadata"), json_get(root, "tokenizer") } };
    return root && (model || error_set(loader->error, ERROR_CORRUPT, "%s: has no section named model", path));
}

bool settings_from_files(struct settings *settings, struct loader *loader, const struct folder *folder)
{
    const char *path = folder_file(folder, "run_config.yaml");
    if (path)
        return read_bridge(settings, loader, path);
    if (!text_equals(path_name(folder->path), "dist_ckpt"))
        return true;
    const char *parent = path_parent(folder->path, loader->arena, loader->error);
    const struct folder *above = parent ? folder_open(parent, loader->arena, loader->error) : NULL;
    if (!(path = folder_file(above, "transformer_config.json")))
        return above != NULL;
    cJSON *root = json_load(loader->files, path, loader->error);
    *settings = (struct settings){ SETTINGS_VERL, path, root, { root } };
    return root != NULL;
}

static const cJSON *find(const struct settings *settings, const char *key)
{
    for (size_t i = 0; i < COUNT_OF(settings->sections); i++) {
        const cJSON *setting = json_get(settings->sections[i], key);
        if (setting && !cJSON_IsNull(setting))
            return setting;
    }
    return NULL;
}

const cJSON *settings_get(const struct settings *settings, const char *key)
{
    const cJSON *setting = find(settings, key);
    for (size_t i = 0; !setting && i < COUNT_OF(other_names); i++)
        if (text_equals(key, other_names[i][0]))
            setting = find(settings, other_names[i][1]);
    return setting;
}

bool settings_is_on(const struct settings *settings, const char *key)
{
    return json_is_on(settings_get(settings, key));
}

uint64_t settings_size(const struct settings *settings, const char *key, uint64_t otherwise)
{
    return json_size(settings_get(settings, key), otherwise);
}

const char *settings_text(const struct settings *settings, const char *key)
{
    const cJSON *setting = settings_get(settings, key);
    return cJSON_IsObject(setting) ? json_text(setting, "_target_") : cJSON_GetStringValue(setting);
}

bool settings_check_layout(const struct settings *settings, struct error *error)
{
    static const char *const interleavings[] = { "moe_mlp_glu_interleave_size",
                                                 "moe_shared_expert_glu_interleave_size" };
    for (size_t i = 0; i < COUNT_OF(interleavings); i++)
        if (settings_is_on(settings, interleavings[i]))
            return error_set(error, ERROR_UNSUPPORTED,
                             "%s: sets %s, and ckptfs cannot put such rows back in order", settings->origin,
                             interleavings[i]);
    return true;
}
