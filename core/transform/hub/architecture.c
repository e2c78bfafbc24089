#include "transform/hub/architecture.h"

#include "base/text.h"
#include "container/json.h"

#include <string.h>

/* A config can nest models without end. Real ones have a dozen or two. */
enum { MOST_PARTS = 128 };
enum { FIELD_PATH, FIELD_CLASS, FIELD_CONFIG, FIELD_ROLE };

struct builder {
    struct architecture *architecture;
    struct arena *arena;
    struct error *error;
};

static bool find_sub_config(const struct builder *builder, const char *path, cJSON **config)
{
    text_list keys = { 0 };
    if (*path && !list_split(path, '.', &keys, builder->arena, builder->error))
        return false;
    vector_each (key, &keys)
        *config = cJSON_IsObject(json_get(*config, *key)) ? json_get(*config, *key) : NULL;
    return true;
}

static const struct model_class *find_in_role(const char *model_type, const char *role, unsigned release)
{
    const struct model_class *class = NULL;
    while ((class = table_next_class(class, model_type, release)))
        if (list_has(class->roles, role, strlen(role)))
            break;
    return class;
}

static bool describe_part(const struct builder *builder, const struct part *parent, const char *record,
                          struct part *part)
{
    unsigned release = builder->architecture->release;
    text_list fields = { 0 };
    part->config = parent->config;
    if (!list_split(record, ':', &fields, builder->arena, builder->error) ||
        !find_sub_config(builder, fields.items[FIELD_CONFIG], &part->config))
        return false;
    part->class = table_find_class(fields.items[FIELD_CLASS], release);
    part->model_type = *fields.items[FIELD_CONFIG] ? part->class->model_type : parent->model_type;
    const char *stated = json_text(part->config, "model_type");
    if (fields.count > FIELD_ROLE && stated && !text_equals(stated, part->model_type)) {
        part->class = find_in_role(stated, fields.items[FIELD_ROLE], release);
        part->model_type = stated;
    }
    part->path =
        arena_format(builder->arena, builder->error, "%s%s.", parent->path, fields.items[FIELD_PATH]);
    return part->path != NULL;
}

static bool add_part(const struct builder *builder, const struct part *part)
{
    if (builder->architecture->parts.count == MOST_PARTS)
        return error_set(builder->error, ERROR_UNSUPPORTED, "the config nests more than %d models",
                         MOST_PARTS);
    text_list records = { 0 };
    const char *list = part->class ? part->class->parts : NULL;
    if (!vector_push(builder->arena, &builder->architecture->parts, *part, builder->error) ||
        (list && *list && !list_split(list, ' ', &records, builder->arena, builder->error)))
        return false;
    vector_each (record, &records) {
        struct part inner;
        if (!describe_part(builder, part, *record, &inner) || !add_part(builder, &inner))
            return false;
    }
    return true;
}

bool architecture_build(struct architecture *architecture, const struct model_class *class, cJSON *config,
                        unsigned release, struct arena *arena, struct error *error)
{
    *architecture = (struct architecture){ .release = release };
    return add_part(&(struct builder){ architecture, arena, error },
                    &(struct part){ class, "", class->model_type, config });
}

bool architecture_holds(const struct architecture *architecture, const char *name)
{
    for (size_t i = architecture->parts.count; i-- > 0;) {
        const struct part *part = &architecture->parts.items[i];
        const char *rest = text_after(name, part->path);
        if (rest)
            return !part->class || !part->class->holds ||
                   list_has(part->class->holds, rest, strcspn(rest, "."));
    }
    return false;
}

const char *architecture_without_base_prefix(const struct architecture *architecture, const char *name)
{
    const char *inner = text_after(text_after(name, architecture_class(architecture)->base_prefix), ".");
    return inner ? inner : name;
}
