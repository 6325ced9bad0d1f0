// llama-server's routes for watching the server, and for saving its slots.
#include <charconv>
#include <filesystem>

#include "base/host.h"
#include "server/api/routes.h"

namespace skiff::server {
namespace {

constexpr size_t max_file_name_bytes = 200;  // leaves room for the suffix of a file that is being written

class MetricsText {
public:
    template <class Number>
    void add(std::string_view name, Number value, std::string_view help) {
        text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n{0} {3}\n", name, help,
                            name.ends_with("_total") ? "counter" : "gauge", value);
    }

    std::string text;
};

double ratio_of(int64_t count, double whole) { return whole > 0 ? static_cast<double>(count) / whole : 0; }

// Those that llama-server has too keep its names, so that dashboards go on working.
void add_generation_metrics(MetricsText& metrics, const Statistics& now, int64_t cache_tokens) {
    metrics.add("llamacpp:prompt_tokens_total", now.prompt_tokens, "Prompt tokens computed.");
    metrics.add("llamacpp:prompt_seconds_total", now.prompt_seconds, "Time on prompts, summed over requests.");
    metrics.add("llamacpp:tokens_predicted_total", now.generated_tokens, "Tokens generated.");
    metrics.add("llamacpp:tokens_predicted_seconds_total", now.generation_seconds,
                "Time on generation, summed over requests.");
    metrics.add("llamacpp:prompt_tokens_seconds", ratio_of(now.prompt_tokens, now.prompt_seconds),
                "A request's mean speed on its prompt.");
    metrics.add("llamacpp:predicted_tokens_seconds", ratio_of(now.generated_tokens, now.generation_seconds),
                "A request's mean speed of generation.");
    metrics.add("llamacpp:n_decode_total", now.steps, "Steps of the engine.");
    metrics.add("llamacpp:requests_processing", now.load.running.size(), "Requests that are running.");
    metrics.add("llamacpp:requests_deferred", now.waiting, "Requests in the queue.");
    metrics.add("llamacpp:kv_cache_tokens", now.load.used_tokens, "Room in the cache that requests hold.");
    metrics.add("llamacpp:kv_cache_usage_ratio", ratio_of(now.load.used_tokens, static_cast<double>(cache_tokens)),
                "The same, as a share of the cache.");
    metrics.add("skiff:cache_size_tokens", cache_tokens, "The size of the cache.");
    metrics.add("skiff:cached_tokens_total", now.cached_tokens, "Prompt tokens that were not computed again.");
    metrics.add("skiff:requests_finished_total", now.finished, "Requests that ran to their end.");
    metrics.add("skiff:requests_cancelled_total", now.cancelled, "Requests whose client left.");
    metrics.add("skiff:requests_refused_total", now.refused, "Requests that found the queue full.");
    metrics.add("skiff:preemptions_total", now.load.preemptions, "Times that a request had to wait for room again.");
    metrics.add("skiff:spill_ram_bytes", now.load.spill.ram_bytes, "Evicted prefixes in RAM.");
    metrics.add("skiff:spill_disk_bytes", now.load.spill.disk_bytes, "Evicted prefixes on disk.");
    metrics.add("skiff:spilled_tokens_total", now.load.spill.spilled_tokens, "Tokens saved on eviction.");
    metrics.add("skiff:restored_tokens_total", now.load.spill.restored_tokens, "Tokens brought back.");
}

bool is_plain_file_name(std::string_view name) {
    const auto is_odd = [](unsigned char byte) { return byte < ' ' || byte == '/' || byte == '\\'; };
    return !name.empty() && name.size() <= max_file_name_bytes && name[0] != '.' && std::ranges::none_of(name, is_odd);
}

std::string_view query_value(std::string_view query, std::string_view name) {
    while (!query.empty()) {
        const std::string_view pair = query.substr(0, query.find('&'));
        if (pair.starts_with(fmt::format("{}=", name))) return pair.substr(name.size() + 1);
        query.remove_prefix(std::min(query.size(), pair.size() + 1));
    }
    return {};
}

// Runs on the engine's thread.
Result<Json> act_on_slot(const Service& service, int slot, const std::string& action, const std::string& name) {
    std::vector<Token>& tokens = service.scheduler->slot_tokens(slot);
    if (action == "erase") {
        service.engine->forget(tokens);
        return Json{{"id_slot", slot}, {"n_erased", std::exchange(tokens, {}).size()}};
    }
    const auto start = std::chrono::steady_clock::now();
    const std::string path = std::filesystem::path(service.model.slot_folder) / name;
    const bool saves = action == "save";
    SKIFF_ASSIGN(const int64_t length,
                 saves ? service.engine->save_state(tokens, path) : service.engine->restore_state(path));
    if (length == 0) return fail("slot {} has nothing to save: it is unused, or its tokens have left the cache", slot);
    if (!saves) {
        SKIFF_ASSIGN(StateFile file, StateFile::open(path, StateFile::Checksum::skip));
        tokens = std::move(file.header.tokens);
    }
    std::error_code ignored;
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    return Json{{"id_slot", slot},
                {"filename", name},
                {saves ? "n_saved" : "n_restored", length},
                {saves ? "n_written" : "n_read", std::filesystem::file_size(path, ignored)},
                {"timings", {{action + "_ms", time.count()}}}};
}

}  // namespace

Status show_health(Call& call) { return call.reply({{"status", "ok"}}); }

Status show_properties(Call& call) {
    const ServedModel& model = call.model;
    const SamplingParams& sampling = model.defaults.sampling;
    const Json params = {{"n_predict", model.defaults.max_tokens},
                         {"temperature", sampling.temperature},
                         {"top_k", sampling.top_k},
                         {"top_p", sampling.top_p},
                         {"min_p", sampling.min_p},
                         {"repeat_last_n", sampling.repeat_last_n},
                         {"repeat_penalty", sampling.repeat_penalty},
                         {"presence_penalty", sampling.presence_penalty},
                         {"frequency_penalty", sampling.frequency_penalty}};
    return call.reply({{"default_generation_settings", {{"n_ctx", model.options.context_tokens}, {"params", params}}},
                       {"total_slots", model.options.sequences},
                       {"model_alias", model.name},
                       {"model_path", model.path},
                       {"modalities", {{"vision", false}, {"audio", false}}},
                       {"chat_template", model.chat_template.value_or("")},
                       {"chat_format", model.chat ? model.chat->style_name() : ""},
                       {"bos_token", model.tokenizer.bos_text()},
                       {"eos_token", model.tokenizer.eos_text()},
                       {"device", model.device},
                       {"build_info", "skiff " SKIFF_VERSION}});
}

Status show_metrics(Call& call) {
    MetricsText metrics;
    if (const EmbeddingQueue* queue = call.service.embeddings) {
        metrics.add("llamacpp:prompt_tokens_total", queue->embedded_tokens(), "Tokens embedded.");
        metrics.add("llamacpp:requests_processing", queue->open_orders(), "Requests that are running or waiting.");
    } else {
        add_generation_metrics(metrics, call.service.scheduler->statistics(), call.model.options.cache_tokens);
    }
    metrics.add("process_resident_private_memory_bytes", resident_private_memory(), "Memory, without mapped files.");
    call.exchange->respond({200, "text/plain; version=0.0.4", std::move(metrics.text)});
    return {};
}

Status show_slots(Call& call) {
    const Statistics now = call.service.scheduler->statistics();
    if (!query_value(call.exchange->request().query, "fail_on_no_slot").empty() &&
        std::ranges::all_of(now.slots, &SlotStatus::busy))
        return call.refuse({503, "every slot is busy"});
    Json slots = Json::array();
    for (const SlotStatus& slot : now.slots) {
        slots.push_back({{"id", slots.size()},
                         {"id_task", slot.request},
                         {"n_ctx", call.model.options.context_tokens},
                         {"is_processing", slot.busy},
                         {"n_prompt_tokens", slot.prompt_tokens},
                         {"n_past", slot.held_tokens},
                         {"next_token", {{"has_next_token", slot.busy}, {"n_decoded", slot.generated_tokens}}}});
    }
    return call.reply(slots);
}

Status change_slot(Call& call) {
    const HttpRequest& request = call.exchange->request();
    const std::string_view number = std::string_view(request.path).substr(request.path.rfind('/') + 1);
    int slot = -1;
    const char* end = std::from_chars(number.data(), number.data() + number.size(), slot).ptr;
    if (end != number.data() + number.size() || slot < 0 || slot >= call.model.options.sequences)
        return fail("the slot is not a number from 0 to {}", call.model.options.sequences - 1);

    const std::string action(query_value(request.query, "action")), name = call.body["filename"].text();
    if (action != "save" && action != "restore" && action != "erase")
        return fail("the action must be save, restore or erase");
    if (action != "erase") {
        if (call.model.slot_folder.empty())
            return call.refuse({501, "start the server with --slot-save-path for this"});
        if (!is_plain_file_name(name)) return fail("'filename' must be the plain name of a file, without a folder");
    }
    call.service.scheduler->run([&service = call.service, exchange = call.exchange, slot, action, name] {
        const Result<Json> result = act_on_slot(service, slot, action, name);
        exchange->respond(result ? json_response(*result) : error_response(Api::llama, {400, result.error().message}));
    });
    return {};
}

}  // namespace skiff::server
