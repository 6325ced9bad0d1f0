#include "capi/model.h"

#include "base/strings.h"
#include "base/thread_pool.h"
#include "capi/source.h"
#include "engine/sizing.h"
#include "engine/trace.h"
#include "engine/vocabulary.h"

namespace skiff::capi {
namespace {

constexpr skiff_model_options model_defaults = {.gpu_layers = -1};
constexpr size_t first_model_options_size = offsetof(skiff_model_options, user_data) + sizeof(void*);

constexpr int64_t usual_streams = 4;
// Idle prefixes fill whatever the cache has, so it has little more than one context.
constexpr int64_t cache_tokens_per_sequence = 8192;

Result<std::optional<Pooling>> read_pooling(const char* name) {
    if (!name) return std::optional<Pooling>();
    for (const Pooling pooling : {Pooling::mean, Pooling::cls, Pooling::last})
        if (pooling_names[static_cast<size_t>(pooling)] == name) return std::optional(pooling);
    return fail("the pooling '{}' is none of mean, cls and last", printable(name));
}

Result<ContextOptions> read_context_options(const skiff_model_options& given) {
    SKIFF_TRY(check_range("threads", given.threads, 0, ThreadPool::max_threads));
    if (given.gpu_layers < -1) return fail("gpu_layers is {}, which is below -1", given.gpu_layers);
    ContextOptions options = {.device = given.device ? given.device : "",
                              .threads = given.threads,
                              .placement = {.gpu_layers = given.gpu_layers < 0 ? fitted_layers : given.gpu_layers},
                              .context_tokens = given.context_tokens,
                              .sequences = given.sequences != 0 ? given.sequences : usual_streams};
    SKIFF_ASSIGN(options.key_format, read_cache_type(given.key_type));
    SKIFF_ASSIGN(options.value_format, read_cache_type(given.value_type));
    SKIFF_TRY(check_options(options));
    return options;
}

Result<ChatFormat> read_chat_format(const ModelFile& file, const char* given, const GrammarCompiler& grammars) {
    if (given) return ChatFormat::create(given, grammars);
    SKIFF_ASSIGN(const std::optional<std::string> source, load_chat_template(file));
    if (!source) return fail("the model has no chat template: give one as the option chat_template");
    return ChatFormat::create(*source, grammars);
}

// Asks before each tensor is read.
Result<std::unique_ptr<Context>> load_unless_stopped(const ModelFile& file, const ContextOptions& options,
                                                     StopCheck& should_stop) {
    SKIFF_ASSIGN(TracedModel traced, trace_file(file, {options.key_format, options.value_format}, options.task));
    for (InputSource& source : traced.model.sources) {
        auto* const loader = std::get_if<WeightLoader>(&source);
        if (!loader) continue;
        *loader = [load = std::move(*loader), &should_stop]() -> Result<SharedBytes> {
            if (should_stop()) return fail("stopped");
            return load();
        };
    }
    return Context::load(file, options, std::move(traced));
}

void describe_model(skiff_model& model, Context& context, bool embeds) {
    const ModelInfo& loaded = context.model();
    model.family = loaded.family;
    model.device = context.device().description();
    model.info = {.family = model.family.c_str(),
                  .device = model.device.c_str(),
                  .parameters = loaded.parameters,
                  .context_tokens = context.options().context_tokens,
                  .vocabulary_size = loaded.vocabulary_size,
                  .embedding_size = embeds ? loaded.output_size : 0};
}

Result<std::unique_ptr<skiff_model>> load_model(const std::string& source, const skiff_model_options& given,
                                                ContextOptions options, std::optional<Pooling> pooling,
                                                StopCheck& should_stop) {
    SKIFF_ASSIGN(const std::string path, locate_source(source, given.offline != 0, should_stop));
    SKIFF_ASSIGN(const ModelFile file, ModelFile::open(path));
    SKIFF_ASSIGN(const Tokenizer tokenizer, load_tokenizer(file));
    SKIFF_ASSIGN(EmbeddingSettings settings, EmbeddingSettings::read(file, pooling));
    if (settings.pooling == Pooling::rank) return fail("the model is a reranker, which the library does not run");

    const GrammarCompiler grammars(tokenizer);
    std::unique_ptr<skiff_model> model(
        new skiff_model{{}, tokenizer, grammars, read_chat_format(file, given.chat_template, grammars)});
    if (given.chat_template) SKIFF_TRY(model->chat);

    const bool embeds = settings.pooling != Pooling::none;
    if (embeds) settings.prepare(options);
    if (embeds && given.sequences == 0) options.sequences = embedding_sequences;
    options.most_cache_tokens = options.sequences * cache_tokens_per_sequence;
    SKIFF_ASSIGN(std::unique_ptr<Context> context, load_unless_stopped(file, options, should_stop));
    describe_model(*model, *context, embeds);
    if (embeds)
        model->embedder.emplace(std::move(context), tokenizer, std::move(settings));
    else
        model->driver = std::make_shared<Driver>(std::move(context), tokenizer);
    return model;
}

}  // namespace
}  // namespace skiff::capi

using namespace skiff;
using namespace skiff::capi;

void skiff_model_options_init(skiff_model_options* options, size_t size) {
    init_options(options, size, model_defaults);
}

skiff_status skiff_model_load(const char* source, const skiff_model_options* options, skiff_model** model) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(model, "model"));
        SKIFF_TRY(require(source, "source"));
        SKIFF_ASSIGN(const skiff_model_options given, read_options(options, model_defaults, first_model_options_size));
        SKIFF_ASSIGN(ContextOptions context, read_context_options(given));
        SKIFF_ASSIGN(const std::optional<Pooling> pooling, read_pooling(given.pooling));
        register_backends_once();
        StopCheck should_stop = {given.should_stop, given.user_data};
        auto loaded = load_model(source, given, std::move(context), pooling, should_stop);
        if (should_stop.stopped) return StopCheck::outcome();
        SKIFF_TRY(outcome_of(loaded, SKIFF_ERROR_LOAD));
        *model = loaded->release();
        return {};
    });
}

void skiff_model_free(skiff_model* model) { free_unless_inherited(model); }

const skiff_model_info* skiff_model_describe(const skiff_model* model) { return model ? &model->info : nullptr; }
