/* llama_logits FILE < text: writes the number of tokens, the tokens, and then the logits after each. */
#include <llama.h>
#include <stdio.h>

enum { MOST = 256 };

int main(int count, char **arguments) {
    char text[4 * MOST];
    llama_token tokens[MOST];
    int32_t bytes = fread(text, 1, sizeof text, stdin);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(arguments[count - 1], llama_model_default_params());
    if (!model) return 1;
    const struct llama_vocab *vocabulary = llama_model_get_vocab(model);
    int32_t length = llama_tokenize(vocabulary, text, bytes, tokens, MOST, true, true);

    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = MOST;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, settings);
    int8_t wanted[MOST];
    for (int i = 0; i < MOST; i++) wanted[i] = 1;
    struct llama_batch batch = llama_batch_get_one(tokens, length);
    batch.logits = wanted;
    if (!context || length < 1 || llama_decode(context, batch)) return 1;

    fwrite(&length, sizeof length, 1, stdout);
    fwrite(tokens, sizeof *tokens, length, stdout);
    for (int i = 0; i < length; i++)
        fwrite(llama_get_logits_ith(context, i), sizeof(float), llama_vocab_n_tokens(vocabulary), stdout);
    return 0;
}
