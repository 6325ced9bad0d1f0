#include <filesystem>
#include <thread>

#include "base/log.h"
#include "base/strings.h"
#include "base/text_file.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/context_flags.h"
#include "cli/environment.h"
#include "cli/model_source.h"
#include "cli/run/prompt_flags.h"
#include "cli/run/sampling_flags.h"
#include "cli/speculation_flags.h"
#include "engine/vocabulary.h"
#include "server/server.h"

namespace skiff::cli {
namespace {

constexpr int64_t usual_slots = 4;
// Idle prefixes fill whatever the cache has, so by default it has little more than one context.
constexpr int64_t cache_tokens_per_slot = 8192;

int64_t mebibytes_to_bytes(int64_t count) { return count < 0 ? int64_t{1} << 60 : count << 20; }

class ServeCommand : public Command {
public:
    void declare(Flags& flags) override {
        source_.declare(flags);
        declare_server(flags);
        declare_answers(flags);
        declare_sampling(flags, settings_.defaults.sampling);
        context_flags_.declare(flags);
        flags.reword("--ctx-size", "The tokens in the cache, which all requests share; 0 for one whole context");
        declare_cache(flags);
        speculation_.declare(flags);
        for (const char* name : {"--metrics", "--slots", "-cb, --cont-batching", "-kvu, --kv-unified",
                                 "--no-context-shift", "--cache-prompt", "--ui, --webui"})
            flags.ignore(name);
        flags.set_footer("A flag can also be set by a variable, such as LLAMA_ARG_PORT for --port.");
        environment_ = read_environment(flags);
    }

    Status run() override {
        SKIFF_TRY(environment_);
        SKIFF_TRY(settings_.defaults.sampling.validate());
        SKIFF_TRY(check_folder());
        if (settings_.name.empty()) settings_.name = default_name();
        settings_.path = source_.name();

        std::optional<Engine> engine;
        SKIFF_ASSIGN(std::unique_ptr<server::Server> server, server::Server::start(options_));
        SKIFF_ASSIGN(const ModelFile file, source_.open());
        SKIFF_ASSIGN(const Tokenizer tokenizer, load_tokenizer_or_numbers(file));
        SKIFF_ASSIGN(const bool embeds, is_embedder(file));
        SKIFF_TRY(embeds ? serve_embedder(*server, file, tokenizer) : serve_engine(*server, file, tokenizer, engine));

        const DeferSignals deferred;
        if (!server->http().on_loopback() && options_.guard.keys.empty())
            log_message(LogLevel::warning, "whoever can reach this address can use the server: set --api-key");
        fmt::print(stderr, "serving {} at {}\n", printable(settings_.name), server->http().url());
        while (pending_signal() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
        fmt::print(stderr, "finishing the requests under way; a second signal ends them\n");
        server.reset();
        if (engine) engine->save_idle_prefixes();
        clear_pending_signal();
        return {};
    }

private:
    void declare_server(Flags& flags) {
        flags.group("Server");
        flags.text("--host", "HOST", "The address to listen on (default: 127.0.0.1)", options_.http.host);
        flags.integer("--port", "The port; 0 takes a free one", options_.http.port, 0, UINT16_MAX);
        flags.value("-a, --alias", "NAME", "What the APIs call the model", [this](const std::string& text) {
            settings_.name = split(text, ',')[0];
            return Status();
        });
        flags.value("--api-key", "KEY,...", "Serve only clients that send one of these",
                    [this](const std::string& text) { return add_keys(text, ','); });
        flags.value("--api-key-file", "FILE", "The same, from the lines of a file",
                    [this](const std::string& path) -> Status {
                        SKIFF_ASSIGN(const std::string text, read_text_file(path));
                        return add_keys(text, '\n');
                    });
        flags.value("--cors-origins", "ORIGIN,...", "Sites whose pages may use the server, or * (default: localhost)",
                    [this](const std::string& text) {
                        options_.guard.origins.clear();
                        for (const std::string_view origin : split(text, ','))
                            options_.guard.origins.push_back(to_lower_ascii(origin));
                        return Status();
                    });
        flags.integer("-np, --parallel", "Requests that run at once; -1 for 4, or 128 texts to embed", slots_, -1);
        flags.integer("--max-queue", "Requests that may wait; more get 429", options_.queue, 0);
        flags.integer("-to, --timeout", "Seconds to wait for a client", options_.http.timeout_seconds, 1);
        flags.toggle("--no-ui, --no-webui", "Leave out the chat page", options_.chat_page, false);
        flags.toggle("--no-warmup", no_warm_up_help, warm_up_, false);
        flags.toggle("--embedding, --embeddings", "Embed texts, and generate none", embeddings_);
        flags.toggle("--rerank, --reranking", "Score documents, and generate nothing", reranking_);
        flags.value("--pooling", "TYPE", "none, mean, cls, last or rank (default: the model's)",
                    [this](const std::string& text) -> Status {
                        SKIFF_ASSIGN(const size_t index,
                                     parse_choice(text, {pooling_names.begin(), pooling_names.end()}));
                        pooling_ = static_cast<Pooling>(index);
                        return {};
                    });
    }

    void declare_answers(Flags& flags) {
        flags.group("Answers");
        template_.declare_template(flags);
        flags.value("-rea, --reasoning", "on|off|auto", "Whether the template is asked for reasoning (default: auto)",
                    parsing_into(settings_.thinking, parse_switch));
        flags.value("--reasoning-format", "FORM",
                    "deepseek parts reasoning from content; none does not (default: auto)",
                    [this](const std::string& text) -> Status {
                        SKIFF_ASSIGN(const size_t index, parse_choice(text, {"none", "auto", "deepseek"}));
                        settings_.extract_reasoning = index > 0;
                        return {};
                    });
        flags.integer("-n, --predict, --n-predict", "The most tokens in an answer; -1 for no limit",
                      settings_.defaults.max_tokens, -2);
    }

    void declare_cache(Flags& flags) {
        flags.integer("-cram, --cache-ram", "MiB of RAM for prefixes that leave the cache; -1 for no limit",
                      ram_mebibytes_, -1);
        flags.integer("--cache-disk", "MiB for them under --slot-save-path; -1 for no limit", disk_mebibytes_, -1);
        flags.text("--slot-save-path", "FOLDER", "Where states are saved", settings_.slot_folder);
    }

    Status add_keys(std::string_view text, char separator) {
        const size_t before = options_.guard.keys.size();
        for (const std::string_view key : split(text, separator))
            if (!key.empty() && !(separator == '\n' && key.starts_with('#'))) options_.guard.keys.emplace_back(key);
        if (options_.guard.keys.size() == before) return fail("there is no key in it");
        return {};
    }

    Status check_folder() const {
        const std::string& folder = settings_.slot_folder;
        if (folder.empty() && disk_mebibytes_ != 0) return fail("--cache-disk needs --slot-save-path FOLDER");
        if (std::error_code ignored; !folder.empty() && !std::filesystem::is_directory(folder, ignored))
            return fail("--slot-save-path: {} is not a folder", folder);
        return {};
    }

    std::string default_name() const {
        if (source_.path.empty()) return source_.repository;
        const std::filesystem::path path = source_.path;
        return (path.has_filename() ? path : path.parent_path()).filename();
    }

    // A model that names a pooling can do nothing else.
    Result<bool> is_embedder(const ModelFile& file) const {
        if (embeddings_ || reranking_ || pooling_) return true;
        SKIFF_ASSIGN(const EmbeddingSettings settings, EmbeddingSettings::read(file));
        return settings.pooling != Pooling::none;
    }

    Result<std::unique_ptr<Context>> load(const ModelFile& file, server::ServedModel& model) const {
        SKIFF_ASSIGN(std::unique_ptr<Context> context, context_flags_.load(file));
        model.device = context->device().description();
        return context;
    }

    Status serve_embedder(server::Server& server, const ModelFile& file, const Tokenizer& tokenizer) {
        SKIFF_ASSIGN(EmbeddingSettings settings, EmbeddingSettings::read(file, reranking_ ? Pooling::rank : pooling_));
        SKIFF_ASSIGN(server::ServedModel model, server::ServedModel::create(file, tokenizer, settings_));
        SKIFF_TRY(size_cache(file, embedding_sequences));
        settings.prepare(context_flags_.options);
        SKIFF_ASSIGN(std::unique_ptr<Context> context, load(file, model));
        server.serve(std::move(model), Embedder(std::move(context), tokenizer, std::move(settings)));
        return {};
    }

    Status serve_engine(server::Server& server, const ModelFile& file, const Tokenizer& tokenizer,
                        std::optional<Engine>& engine) {
        SKIFF_ASSIGN(settings_.chat_template, template_.read_template(file));
        settings_.template_variables = template_.template_variables();
        SKIFF_ASSIGN(server::ServedModel model, server::ServedModel::create(file, tokenizer, settings_));
        SKIFF_TRY(size_cache(file, usual_slots));
        SKIFF_ASSIGN(Speculator speculator, speculation_.load(source_, tokenizer, context_flags_));
        SKIFF_ASSIGN(std::unique_ptr<Context> context, load(file, model));
        if (warm_up_) SKIFF_TRY(context->warm_up());
        engine.emplace(std::move(context), tokenizer, std::move(speculator));
        SKIFF_TRY(engine->spill_to({mebibytes_to_bytes(ram_mebibytes_), mebibytes_to_bytes(disk_mebibytes_),
                                    settings_.slot_folder + "/prefixes"}));
        server.serve(std::move(model), *engine);
        return {};
    }

    // As in llama-server, -c is the size of the whole cache. One request may take all of it that the model can use.
    Status size_cache(const ModelFile& file, int64_t default_slots) {
        ContextOptions& options = context_flags_.options;
        options.sequences = slots_ > 0 ? slots_ : default_slots;
        options.cache_tokens = options.context_tokens;
        options.most_cache_tokens = options.sequences * cache_tokens_per_slot;
        SKIFF_ASSIGN(const std::string family, file.metadata().get_string("general.architecture"));
        SKIFF_ASSIGN(const int64_t trained, file.metadata().get_int(family + ".context_length", INT64_MAX));
        options.context_tokens = std::min(options.context_tokens, trained);
        return {};
    }

    ModelSource source_;
    ContextFlags context_flags_;
    SpeculationFlags speculation_;
    PromptFlags template_;
    server::ServerOptions options_;
    server::ModelSettings settings_;
    int64_t slots_ = -1, ram_mebibytes_ = 8192, disk_mebibytes_ = 0;
    bool embeddings_ = false, reranking_ = false, warm_up_ = true;
    std::optional<Pooling> pooling_;
    Status environment_;
};

}  // namespace

std::unique_ptr<Command> make_serve_command() { return std::make_unique<ServeCommand>(); }

}  // namespace skiff::cli
