#include "transform/adapter/peft_name.h"

#include "base/text.h"

#include <string.h>

static const char *const markers[] = {
    [PEFT_PLAIN] = "",
    [PEFT_BASE_LAYER] = "base_layer",
    [PEFT_ORIGINAL] = "original_module",
    [PEFT_TRAINED_COPY] = "modules_to_save",
    [PEFT_DOWN] = "lora_A",
    [PEFT_UP] = "lora_B",
    [PEFT_EMBEDDING_DOWN] = "lora_embedding_A",
    [PEFT_EMBEDDING_UP] = "lora_embedding_B",
    [PEFT_MAGNITUDES] = "lora_magnitude_vector",
};

static const char *const foreign_markers[] = { "lora_*",
                                               "ia3_l",
                                               "hada_*",
                                               "lokr_*",
                                               "oft_*",
                                               "boft_*",
                                               "vera_*",
                                               "vblora_*",
                                               "randlora_*",
                                               "delora_*",
                                               "hra_u",
                                               "bone_block",
                                               "miss_block",
                                               "fourierft_*",
                                               "waveft_*",
                                               "c3a_*",
                                               "shira_*",
                                               "road_*",
                                               "poly_lora_*",
                                               "ln_tuning_layers",
                                               "adaption_*",
                                               "trainable_tokens_*",
                                               "prompt_embeddings",
                                               "internal_xlora_*",
                                               NULL };

static enum peft_role role_of(const char *component, size_t size)
{
    char text[32];
    if (size >= sizeof text || !memchr(component, '_', size)) /* every marker has one */
        return PEFT_PLAIN;
    *(char *)mempcpy(text, component, size) = '\0';
    for (enum peft_role role = PEFT_BASE_LAYER; role < COUNT_OF(markers); role++)
        if (text_equals(text, markers[role]))
            return role;
    return text_match_any(text, foreign_markers) ? PEFT_FOREIGN : PEFT_PLAIN;
}

static const char *next_component(const char *component)
{
    component += strcspn(component, ".");
    return component + (*component == '.');
}

/* An adapter may lie inside a base layer, so any other marker beats that one. */
static const char *find_marker(const char *name, enum peft_role *role)
{
    const char *marker = NULL;
    *role = PEFT_PLAIN;
    for (const char *at = name; *at && *role <= PEFT_BASE_LAYER; at = next_component(at)) {
        enum peft_role found = role_of(at, strcspn(at, "."));
        if (found > *role) {
            *role = found;
            marker = at;
        }
    }
    /* A mask decoder has one of these too, but not by adapter. */
    if (*role == PEFT_PLAIN && strstr(name, "prompt_encoder." PEFT_DEFAULT_NAME ".")) {
        *role = PEFT_FOREIGN;
        marker = name;
    }
    return marker;
}

static bool starts_with_adapter(enum peft_role role, const char *rest)
{
    if (role == PEFT_TRAINED_COPY)
        return strchr(rest, '.') != NULL;
    return peft_role_is_lora(role) && *rest && !text_equals(rest, "weight") && !text_equals(rest, "bias");
}

bool peft_name_parse(const char *name, struct peft_name *parts, struct arena *arena, struct error *error)
{
    *parts = (struct peft_name){ .module = "", .leaf = name };
    const char *marker = find_marker(name, &parts->role);
    if (!marker)
        return true;
    const char *rest = parts->leaf = next_component(marker);
    if (starts_with_adapter(parts->role, rest)) {
        parts->leaf = next_component(rest);
        if (!(parts->adapter = arena_string(arena, rest, strcspn(rest, "."), error)))
            return false;
    }
    return (parts->module = arena_string(arena, name, (size_t)(marker - name), error)) != NULL;
}

const char *peft_name_join(const struct peft_name *parts, struct arena *arena, struct error *error)
{
    return arena_format(arena, error, "%s%s%s%s%s%s", parts->module, markers[parts->role],
                        parts->adapter ? "." : "", parts->adapter ? parts->adapter : "",
                        *parts->leaf && parts->role != PEFT_PLAIN ? "." : "", parts->leaf);
}

const char *peft_name_target(const struct peft_name *parts, struct arena *arena, struct error *error)
{
    return arena_format(arena, error, "%s%s", parts->module,
                        peft_role_is_lora(parts->role) ? "weight" : parts->leaf);
}

const char *peft_name_find(const char *name, const char *component)
{
    size_t size = strlen(component);
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.'))
        if (strncmp(dot + 1, component, size) == 0 && (dot[size + 1] == '.' || !dot[size + 1]))
            return dot;
    return NULL;
}
