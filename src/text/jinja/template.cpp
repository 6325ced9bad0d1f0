#include "text/jinja/template.h"

#include <new>

#include "base/strings.h"
#include "text/jinja/parser.h"
#include "text/jinja/statements.h"

namespace skiff::jinja {
namespace {

constexpr int64_t max_source_bytes = 1 << 20;
constexpr int64_t max_message_characters = 2000;

Error describe(const TemplateError& error) {
    // A message can quote a value of any size.
    std::string message = error.message.substr(0, character_offset(error.message, max_message_characters));
    if (message.size() < error.message.size()) message += "...";
    if (error.refusal) return fail("line {} refuses the input: {}", error.line, message);
    return error.line == 0 ? Error{message} : fail("line {}: {}", error.line, message);
}

}  // namespace

Result<Template> Template::parse(std::string_view source) try {
    if (std::ssize(source) > max_source_bytes)
        return fail("the source is longer than {}", format_bytes(max_source_bytes));
    return Template(std::make_shared<const Body>(Parser(tokenize(source)).parse_template()));
} catch (const TemplateError& error) {
    return describe(error);
} catch (const std::bad_alloc&) {
    return fail("out of memory");
}

Result<std::vector<TextSegment>> Template::render(const std::function<Value()>& variables,
                                                  const RenderOptions& options) const try {
    Sandbox sandbox(options);
    const Value given = variables();
    const auto scope = std::make_shared<Scope>(nullptr);
    for (const auto& [name, value] : given.entries()) scope->set(name.bytes(), value);
    return render_body(*body_, *scope).segments();
} catch (const TemplateError& error) {
    return describe(error);
} catch (const std::bad_alloc&) {
    return fail("out of memory");
}

}  // namespace skiff::jinja
