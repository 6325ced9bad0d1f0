#include "cli/run/grammar_flags.h"

#include <nlohmann/json.hpp>

#include "base/text_file.h"
#include "text/json.h"

namespace skiff::cli {

void GrammarFlags::declare(Flags& flags) {
    flags.group("Constraint");
    flags.text("--grammar", "GBNF", "A grammar that the answer must follow", grammar_);
    flags.text("--grammar-file", "FILE", "The same, from a file", grammar_path_);
    flags.text("-j, --json-schema", "JSON", "A JSON Schema that the answer must satisfy; {} for any JSON", schema_);
    flags.text("-jf, --json-schema-file", "FILE", "The same, from a file", schema_path_);
}

Result<std::shared_ptr<const Grammar>> GrammarFlags::compile(const Tokenizer& tokenizer) const {
    const int given = grammar_.has_value() + grammar_path_.has_value() + schema_.has_value() + schema_path_.has_value();
    if (given == 0) return nullptr;
    if (given > 1) return fail("give only one of --grammar, --grammar-file, --json-schema and --json-schema-file");
    const std::optional<std::string>& path = grammar_path_ ? grammar_path_ : schema_path_;
    SKIFF_ASSIGN(const std::string text, path ? read_text_file(*path) : grammar_ ? *grammar_ : *schema_);
    const GrammarCompiler compiler(tokenizer);
    if (grammar_ || grammar_path_) return compiler.from_gbnf(text);
    SKIFF_ASSIGN(const auto schema, parse_bounded_json(text, "the JSON Schema"));
    return compiler.from_json_schema(schema);
}

}  // namespace skiff::cli
