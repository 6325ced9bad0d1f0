/* Skiff's C interface. docs/library.md is its manual.
 *
 * Compatibility. A program built against one release runs with every later library of the same soname. Functions,
 * constants and the fields at the end of a struct may be added, and nothing else changes. So:
 *   - Fill a struct of options with its _init function, which records the struct's size.
 *   - Read the structs that the library gives through their pointers, and expect constants that you do not know.
 *
 * Errors. A call that fails returns a status other than SKIFF_OK, sets the pointers that it was to give to NULL, and
 * leaves a sentence for skiff_last_error(). No exception leaves a call.
 *
 * Memory. A call keeps none of its arguments' memory, but for skiff_tensor_wrap(). Handles may be freed in any order,
 * and each _free function takes NULL.
 *
 * Text is UTF-8. A string without a size ends in a zero byte, and so does every string that the library gives.
 *
 * Threads. Any thread may make any call, and each handle says how many may at once. No call on a handle may overlap
 * its _free. After fork(), the child cannot use the parent's models, streams, caches or devices, but may
 * free them.
 */
#ifndef SKIFF_H
#define SKIFF_H

#include <stddef.h>
#include <stdint.h>

#include "skiff/version.h"

#define SKIFF_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C */

/* ---- The library */

typedef int32_t skiff_status;
enum {
    SKIFF_OK = 0,
    SKIFF_ERROR_ARGUMENT = 1,    /* the call was refused, and nothing has changed */
    SKIFF_ERROR_UNSUPPORTED = 2, /* this model cannot do that, as an encoder cannot chat */
    SKIFF_ERROR_LOAD = 3,        /* a file, a download or a device is not to be had, or the model does not fit */
    SKIFF_ERROR_COMPUTE = 4,     /* the work failed on the device, or its result is not finite */
    SKIFF_ERROR_MEMORY = 5,      /* the host's ran out */
    SKIFF_ERROR_STOPPED = 6,     /* by a skiff_stop_check */
    SKIFF_ERROR_TIMEOUT = 7,     /* nothing has come yet; call again */
    SKIFF_ERROR_INTERNAL = 8
};

/* Of this thread's latest call that failed. It lasts until the next one fails. */
SKIFF_API const char* skiff_last_error(void);

/* Of the library that is loaded, such as "0.1.0". SKIFF_VERSION is that of this header. */
SKIFF_API const char* skiff_version(void);

/* What is written to standard error, for the whole process. The default is SKIFF_LOG_PROGRESS. */
typedef int32_t skiff_log_level;
enum { SKIFF_LOG_NOTHING = 0, SKIFF_LOG_WARNINGS = 1, SKIFF_LOG_PROGRESS = 2, SKIFF_LOG_DETAILS = 3 };
SKIFF_API skiff_status skiff_set_log_level(skiff_log_level level);

/* For the results of skiff_tokenize() and skiff_detokenize(). */
SKIFF_API void skiff_free(void* memory);

/* A long call asks this between its steps, on the caller's thread, and gives up if the answer is not 0. */
typedef int (*skiff_stop_check)(void* user_data);

/* ---- Tensors: dense, with the slowest axis first. They never change, so any number of threads may use one.
 *
 * An op computes nothing: it gives a tensor that is still to be computed. skiff_evaluate() does the work. */

typedef struct skiff_tensor skiff_tensor;

/* As GGUF numbers them. Its quantized types may be used too, by their numbers. */
typedef int32_t skiff_type;
enum { SKIFF_TYPE_F32 = 0, SKIFF_TYPE_F16 = 1, SKIFF_TYPE_I32 = 26, SKIFF_TYPE_BF16 = 30 };

/* Copies `data`, which has `data_size` bytes. */
SKIFF_API skiff_status skiff_tensor_create(skiff_type type, const int64_t* shape, size_t rank, const void* data,
                                           size_t data_size, skiff_tensor** tensor);
/* Borrows host memory, which must outlive the tensor and all that are still to be computed from it. Each evaluation
 * reads it anew. */
SKIFF_API skiff_status skiff_tensor_wrap(skiff_type type, const int64_t* shape, size_t rank, void* data,
                                         skiff_tensor** tensor);
SKIFF_API void skiff_tensor_free(skiff_tensor* tensor);

typedef struct skiff_tensor_info {
    skiff_type type;
    size_t rank;
    const int64_t* shape;
    void* data;            /* if it was made in host memory, as by the two calls above or by skiff_embed(); else NULL */
    const char* type_name; /* "f32", "q4_K" */
    size_t data_size;      /* of its elements, in bytes */
    int32_t is_evaluated;  /* 0 if it is still to be computed */
} skiff_tensor_info;

/* It lasts as long as the tensor. NULL gives NULL. */
SKIFF_API const skiff_tensor_info* skiff_tensor_describe(const skiff_tensor* tensor);
/* The elements of an evaluated tensor, in host memory that lasts as long as it does. */
SKIFF_API skiff_status skiff_tensor_read(const skiff_tensor* tensor, const void** data);

typedef struct skiff_attribute {
    const char* name;
    const char* text; /* a word, or NULL for the numbers */
    const double* numbers;
    size_t count;
} skiff_attribute;

/* docs/ops.md lists the ops, with their inputs, attributes and results. An optional input may be NULL. */
SKIFF_API skiff_status skiff_apply(const char* op, const skiff_tensor* const* inputs, size_t input_count,
                                   const skiff_attribute* attributes, size_t attribute_count, skiff_tensor** results,
                                   size_t result_count);
/* The derivative of the sum of `result` by each of `count` f32 tensors that it is still to be computed from. */
SKIFF_API skiff_status skiff_gradients(const skiff_tensor* result, const skiff_tensor* const* tensors, size_t count,
                                       skiff_tensor** gradients);

/* Any number of threads may use one, and take turns. */
typedef struct skiff_device skiff_device;

/* `name` and `threads` are as for a model, but for only one device. */
SKIFF_API skiff_status skiff_device_open(const char* name, int32_t threads, skiff_device** device);
SKIFF_API void skiff_device_free(skiff_device* device);

/* Computes the tensors together. Each result has the same values, lies on the device, and has no history. The plan is
 * kept, and serves again when the same ops meet the same shapes. */
SKIFF_API skiff_status skiff_evaluate(skiff_device* device, const skiff_tensor* const* tensors, size_t count,
                                      skiff_tensor** results);

/* ---- Files of tensors. Any number of threads may read one. */

typedef struct skiff_file skiff_file;

/* `source` is as for a model, or a safetensors file. Tensors keep the names and shapes that they have there. */
SKIFF_API skiff_status skiff_file_open(const char* source, skiff_file** file);
SKIFF_API void skiff_file_free(skiff_file* file);

typedef struct skiff_file_info {
    const char* path; /* where it lies, also after a download */
    const char* const* names;
    size_t count;
} skiff_file_info;

/* It lasts as long as the handle. NULL gives NULL. */
SKIFF_API const skiff_file_info* skiff_file_describe(const skiff_file* file);
/* Its elements are read when they are first needed. */
SKIFF_API skiff_status skiff_file_get(const skiff_file* file, const char* name, skiff_tensor** tensor);
/* Writes evaluated tensors of up to four axes as GGUF. The file appears whole or not at all. */
SKIFF_API skiff_status skiff_file_save(const char* path, const char* const* names, const skiff_tensor* const* tensors,
                                       size_t count);

/* ---- Models. Any number of threads may use one at once. */

typedef struct skiff_model skiff_model;

typedef struct skiff_model_options {
    size_t size;
    const char* device;     /* "cpu", "cuda1", or several parted by commas; NULL picks the fastest */
    int32_t threads;        /* on the CPU; 0 picks by the cores */
    int32_t gpu_layers;     /* how many of the last layers leave the CPU; -1, the default, is as many as fit */
    int64_t context_tokens; /* the longest sequence; 0 is the model's own limit, or as much of it as fits */
    int32_t sequences;      /* how many share a step; 0 is 4 streams, or 128 texts to embed */
    int32_t offline;        /* if not 0, nothing is downloaded */
    const char* key_type;   /* of the cache, such as "q4_0"; NULL is "f16" */
    const char* value_type;
    const char* chat_template; /* Jinja source, in place of the model's */
    const char* pooling;       /* "mean", "cls" or "last", in place of the model's. A model that has one only embeds. */
    skiff_stop_check should_stop;
    void* user_data;
} skiff_model_options;

/* skiff_model_options_init(&options, sizeof options) sets the defaults. */
SKIFF_API void skiff_model_options_init(skiff_model_options* options, size_t size);

/* `source` is a GGUF file or a Hugging Face folder. If there is none of that name, OWNER/NAME[:QUANT] is downloaded
 * from Hugging Face. Here and below, NULL options are the defaults. */
SKIFF_API skiff_status skiff_model_load(const char* source, const skiff_model_options* options, skiff_model** model);
/* The model stays in memory until its streams are freed too. The last of these calls waits for the step under way. */
SKIFF_API void skiff_model_free(skiff_model* model);

typedef struct skiff_model_info {
    const char* family; /* "llama" */
    const char* device; /* a description, for people */
    int64_t parameters;
    int64_t context_tokens;
    int64_t vocabulary_size;
    int64_t embedding_size; /* 0 for a model that generates */
} skiff_model_info;

/* It lasts as long as the handle. NULL gives NULL. */
SKIFF_API const skiff_model_info* skiff_model_describe(const skiff_model* model);

typedef int32_t skiff_token;

enum {
    SKIFF_TOKENS_ADD_SPECIAL = 1, /* those that the vocabulary puts around a text; only for skiff_tokenize() */
    SKIFF_TOKENS_CONTROL = 2      /* control tokens are spelled in the text */
};

SKIFF_API skiff_status skiff_tokenize(const skiff_model* model, const char* text, size_t text_size, uint32_t flags,
                                      skiff_token** tokens, size_t* token_count);
/* The bytes may begin or end within a character. */
SKIFF_API skiff_status skiff_detokenize(const skiff_model* model, const skiff_token* tokens, size_t token_count,
                                        uint32_t flags, char** text, size_t* text_size);

/* ---- Embeddings */

typedef struct skiff_embed_options {
    size_t size;
    skiff_stop_check should_stop;
    void* user_data;
} skiff_embed_options;

SKIFF_API void skiff_embed_options_init(skiff_embed_options* options, size_t size);

/* Gives f32[count, embedding_size], normalized if the model is meant to be. Without `sizes`, the texts end in zero
 * bytes. One that is longer than the context is refused. */
SKIFF_API skiff_status skiff_embed(skiff_model* model, const char* const* texts, const size_t* sizes, size_t count,
                                   const skiff_embed_options* options, skiff_tensor** vectors);

/* ---- Conversations: lists of messages, for any model. Any number of threads may read one that none adds to. */

typedef struct skiff_conversation skiff_conversation;

SKIFF_API skiff_status skiff_conversation_create(skiff_conversation** conversation);
SKIFF_API void skiff_conversation_free(skiff_conversation* conversation);

/* `role` is "system", "user", "assistant" or "tool". A tool's result answers the first call that has none. */
SKIFF_API skiff_status skiff_conversation_add(skiff_conversation* conversation, const char* role, const char* content,
                                              size_t content_size);
/* One message as in OpenAI's chat completions, such as that of a skiff_reply. */
SKIFF_API skiff_status skiff_conversation_add_json(skiff_conversation* conversation, const char* message);

/* ---- Streams: answers under way. One thread at a time may read one, and any may cancel it meanwhile.
 *
 * A model's own thread computes its streams in shared steps, and pauses while each is far enough ahead of its reader.
 * The part of a prompt that the cache still holds is not computed again. */

typedef struct skiff_stream skiff_stream;

typedef int32_t skiff_tool_choice;
enum { SKIFF_TOOLS_AUTO = 0, SKIFF_TOOLS_NONE = 1, SKIFF_TOOLS_REQUIRED = 2 };

/* The sampling settings have llama.cpp's meanings and defaults. */
typedef struct skiff_generate_options {
    size_t size;
    int64_t max_tokens; /* -1, the default, is no limit */
    int64_t seed;       /* -1, the default, is random */
    float temperature;  /* 0 takes the likeliest token */
    int32_t top_k;
    float top_p;
    float min_p;
    int32_t repeat_last_n;
    float repeat_penalty;
    float frequency_penalty;
    float presence_penalty;
    const char* const* stop; /* the answer ends before any of these */
    size_t stop_count;

    /* The answer is held to one of these. */
    const char* json_schema;
    const char* grammar; /* GBNF */

    /* Only for skiff_chat(). */
    const char* tools; /* a JSON array, as in OpenAI's chat completions */
    skiff_tool_choice tool_choice;
    const char* tool_name;          /* asks for exactly one call, of this tool */
    const char* template_variables; /* a JSON object, such as {"enable_thinking": false} */
} skiff_generate_options;

SKIFF_API void skiff_generate_options_init(skiff_generate_options* options, size_t size);

/* These check the request and start its answer, without waiting for the model. The first takes control tokens that
 * are spelled in the prompt; in a message they stay text. */
SKIFF_API skiff_status skiff_generate(skiff_model* model, const char* prompt, size_t prompt_size,
                                      const skiff_generate_options* options, skiff_stream** stream);
SKIFF_API skiff_status skiff_generate_from_tokens(skiff_model* model, const skiff_token* prompt, size_t token_count,
                                                  const skiff_generate_options* options, skiff_stream** stream);
SKIFF_API skiff_status skiff_chat(skiff_model* model, const skiff_conversation* conversation,
                                  const skiff_generate_options* options, skiff_stream** stream);

/* The answer ends after the step under way. What it has by then can still be read. */
SKIFF_API void skiff_stream_cancel(skiff_stream* stream);
/* Cancels it too. */
SKIFF_API void skiff_stream_free(skiff_stream* stream);

typedef int32_t skiff_piece_kind;
enum { SKIFF_PIECE_CONTENT = 0, SKIFF_PIECE_REASONING = 1 };

typedef struct skiff_piece {
    skiff_piece_kind kind;
    const char* text; /* whole characters, and never empty */
    size_t text_size;
} skiff_piece;

/* Gives the next piece, which lasts until the stream is read again, or NULL at the end. With a negative timeout it
 * waits for as long as that takes. */
SKIFF_API skiff_status skiff_stream_next(skiff_stream* stream, int32_t timeout_ms, const skiff_piece** piece);

typedef int32_t skiff_finish;
enum {
    SKIFF_FINISH_COMPLETE = 0, /* the model ended it */
    SKIFF_FINISH_STOP_STRING = 1,
    SKIFF_FINISH_MAX_TOKENS = 2,
    SKIFF_FINISH_CONTEXT_FULL = 3,
    SKIFF_FINISH_CANCELLED = 4
};

typedef struct skiff_tool_call {
    const char* id;
    const char* name;
    const char* arguments; /* a JSON object, unless the answer was cut off within it */
} skiff_tool_call;

typedef struct skiff_reply {
    skiff_finish finish;
    const char* content;
    size_t content_size;
    const char* reasoning;
    size_t reasoning_size;
    const skiff_tool_call* const* calls;
    size_t call_count;
    const char* message;       /* all of those as JSON, for skiff_conversation_add_json() */
    const skiff_token* tokens; /* those that were generated */
    size_t token_count;
    int64_t prompt_tokens;
    int64_t cached_tokens; /* of the prompt, which were not computed again */
} skiff_reply;

/* Reads to the end, and gives the whole answer. It lasts as long as the stream. */
SKIFF_API skiff_status skiff_stream_finish(skiff_stream* stream, const skiff_reply** reply);

/* ---- Attention alone: the paged keys and values of one layer and one sequence. One thread at a time. */

typedef struct skiff_kv_cache skiff_kv_cache;

typedef struct skiff_kv_cache_options {
    size_t size;
    /* These four have no defaults. */
    int32_t heads; /* of the queries; a multiple of the next */
    int32_t key_value_heads;
    int32_t key_size;
    int32_t max_tokens;   /* memory is taken as they come, where the device allows */
    int32_t value_size;   /* 0 is the key's */
    int32_t threads;      /* as for a model */
    const char* device;   /* likewise, but only one */
    const char* key_type; /* likewise */
    const char* value_type;
    float scale;    /* of the scores; 0 is 1 / sqrt(key_size) */
    float soft_cap; /* 0 is none */
    int64_t window; /* how many tokens a query sees, its own included; 0 is all */
} skiff_kv_cache_options;

SKIFF_API void skiff_kv_cache_options_init(skiff_kv_cache_options* options, size_t size);

SKIFF_API skiff_status skiff_kv_cache_create(const skiff_kv_cache_options* options, skiff_kv_cache** cache);
SKIFF_API void skiff_kv_cache_free(skiff_kv_cache* cache);

/* In tokens. NULL gives 0. */
SKIFF_API int64_t skiff_kv_cache_length(const skiff_kv_cache* cache);
SKIFF_API skiff_status skiff_kv_cache_truncate(skiff_kv_cache* cache, int64_t length);

/* Tensors are [tokens, heads, size], with any rotary embedding already applied. `queries` may be NULL; with those of
 * the same tokens, keys of four or five bits are rounded to suit them. */
SKIFF_API skiff_status skiff_kv_cache_append(skiff_kv_cache* cache, const skiff_tensor* keys,
                                             const skiff_tensor* values, const skiff_tensor* queries);
/* Causal attention for the queries of the cache's last tokens. Gives f32[tokens, heads, value_size]. */
SKIFF_API skiff_status skiff_kv_cache_attend(skiff_kv_cache* cache, const skiff_tensor* queries, skiff_tensor** result);

/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#ifdef __cplusplus
}
#endif

#endif
