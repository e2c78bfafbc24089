/* Chooses the folders that give the tokenizer, the processor and a remote model's code. */
#include "model/places.h"

#include "container/json.h"

/* A checkpoint could otherwise name any folder as its base, and any Python file there as its code. */
static bool may_take_code_from_base(struct model *model)
{
    struct error ignored;
    if (model->options->base || !json_get(model->config, "auto_map"))
        return true;
    CLEANUP(json_free)
    cJSON *own = model_load_found_config(model, folder_file(model->base_folder, "config.json"), &ignored);
    return json_get(own, "auto_map") != NULL;
}

bool model_add_companions(struct model *model, struct error *error)
{
    struct companions companions = { model->companions, &model->files, &model->named->notes, &model->arena,
                                     error };
    const char *given = model->options->tokenizer;
    const struct folder *tokenizer = places_find_tokenizer(model, error);
    if (given && !companions_found(tokenizer, COMPANIONS_TOKENIZER))
        return tokenizer && error_set(error, ERROR_SYSTEM, "--tokenizer %s: has no tokenizer's files", given);
    model->tokenizer_origin = tokenizer ? tokenizer->path : NULL;

    const struct folder *folders[] = { [COMPANIONS_TOKENIZER] = tokenizer,
                                       [COMPANIONS_PROCESSOR] =
                                           places_find_companions(model, COMPANIONS_PROCESSOR),
                                       [COMPANIONS_GENERATION] =
                                           places_find_companions(model, COMPANIONS_GENERATION) };
    for (enum companion_set set = 0; set < COUNT_OF(folders); set++)
        if (folders[set] && !companions_add(&companions, folders[set], set))
            return false;
    /* Trainer does not always copy a remote-code model's files, and then the base has them. */
    return companions_add_code(&companions, model->config_folder, model->config) &&
           (!may_take_code_from_base(model) ||
            companions_add_code(&companions, model->base_folder, model->config));
}
