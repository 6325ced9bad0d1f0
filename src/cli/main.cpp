#include <cstdio>
#include <exception>
#include <new>

#include "backends/builtin.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/parser.h"

namespace skiff::cli {
namespace {

struct CommandEntry {
    std::string_view name;
    std::string_view summary;
    std::unique_ptr<Command> (*make)();
};

constexpr CommandEntry commands[] = {
    {"run", "Answer a prompt, or chat", make_run_command},
    {"serve", "Serve the APIs of OpenAI, Anthropic, Ollama and llama-server", make_serve_command},
    {"worker", "Lend this machine's devices to others", make_worker_command},
    {"embed", "Turn texts into vectors", make_embed_command},
    {"rerank", "Score documents against a query", make_rerank_command},
    {"bench", "Measure the speed of prompts and generation", make_bench_command},
    {"convert", "Make a GGUF file of a Hugging Face model", make_convert_command},
    {"quantize", "Store a model's weights in fewer bits", make_quantize_command},
    {"split", "Cut a GGUF file into parts, or merge them", make_split_command},
    {"imatrix", "Measure which weights matter, for quantize", make_imatrix_command},
    {"finetune", "Train a LoRA adapter on texts or chats", make_finetune_command},
    {"perplexity", "Measure how well a model predicts a text", make_perplexity_command},
    {"logits", "Write the logits of a list of tokens to a file", make_logits_command},
    {"tokenize", "Show the tokens of a text", make_tokenize_command},
    {"inspect", "Show a model's metadata, tensors and sizes", make_inspect_command},
    {"check", "Compare a device's kernels with expected results", make_check_command},
    {"tune", "Find the fastest sizes for a GPU's kernels", make_tune_command},
    {"devices", "List the devices, or why a back end has none", make_devices_command},
};

Status print_overview() {
    std::string text =
        "Skiff runs language models from GGUF files and Hugging Face folders.\n\n"
        "Usage: skiff COMMAND [OPTIONS]\n\nCommands:\n";
    for (const CommandEntry& entry : commands) text += fmt::format("  {:<12}{}\n", entry.name, entry.summary);
    return print(text +
                 "\nTry: skiff run -hf HuggingFaceTB/SmolLM2-135M-Instruct\n"
                 "'skiff COMMAND --help' lists a command's options, and 'skiff --version' shows the version.\n");
}

Result<const CommandEntry*> find_command(const std::string& name) {
    std::vector<std::string> known = {"--help", "--version"};
    for (const CommandEntry& entry : commands) {
        if (entry.name == name) return &entry;
        known.emplace_back(entry.name);
    }
    if (const auto meant = closest_spelling(name, known))
        return fail("unknown command '{}': did you mean '{}'?", name, *meant);
    if (name.starts_with('-')) return fail("a command must come before {0}, as in 'skiff run {0} ...'", name);
    return fail("unknown command '{}': see 'skiff --help'", name);
}

Status run_command(const std::string& name, std::span<const std::string> arguments) {
    SKIFF_ASSIGN(const CommandEntry* entry, find_command(name));
    const std::unique_ptr<Command> command = entry->make();
    Flags flags;
    bool verbose = false;
    flags.toggle("-v, --verbose", "Report what is being done, on standard error", verbose);
    command->declare(flags);
    SKIFF_ASSIGN(const Action action, parse_arguments(name, flags, arguments));
    if (action == Action::help) return print(help_text(name, entry->summary, flags));

    if (verbose) set_log_level(LogLevel::debug);
    register_builtin_backends();
    return command->run();
}

Status dispatch(const std::vector<std::string>& arguments) {
    if (arguments.empty()) return fail("no command was given: see 'skiff --help'");
    const std::string& first = arguments[0];
    if (first == "--version" || first == "version") return print("skiff " SKIFF_VERSION "\n");
    if (first == "help" && arguments.size() > 1) return run_command(arguments[1], std::vector<std::string>{"--help"});
    if (first == "help" || first == "--help" || first == "-h") return print_overview();
    return run_command(first, std::span(arguments).subspan(1));
}

// Skiff throws nothing itself, but the standard library does when memory or threads run out.
Status dispatch_catching(const std::vector<std::string>& arguments) {
    try {
        return dispatch(arguments);
    } catch (const std::bad_alloc&) {
        return fail("out of memory");
    } catch (const std::exception& error) {
        return Error{error.what()};
    }
}

}  // namespace
}  // namespace skiff::cli

int main(int argc, char** argv) {
    using namespace skiff::cli;
    install_signal_handlers();
    const skiff::Status status = dispatch_catching({argv + 1, argv + argc});
    if (pending_signal() != 0) return 128 + pending_signal();
    if (status || output_was_closed()) return 0;
    std::fprintf(stderr, "error: %s\n", printable(status.error().message).c_str());
    return 1;
}
