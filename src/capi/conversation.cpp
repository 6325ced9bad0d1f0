#include "capi/conversation.h"

#include "base/utf8.h"
#include "capi/boundary.h"
#include "text/json.h"

using namespace skiff;
using namespace skiff::capi;

namespace {

Status check_utf8(std::string_view text, std::string_view name) {
    const size_t valid = valid_utf8_prefix(text);
    return valid == text.size() ? Status() : fail("{} is not UTF-8, from byte {} on", name, valid);
}

// Which roles there are, and what else a message may hold, is the chat template's to say.
Status add_message(skiff_conversation& conversation, nlohmann::ordered_json message) {
    const nlohmann::ordered_json* role = json_member(message, "role");
    if (!role || !role->is_string() || role->get_ref<const std::string&>().empty())
        return fail("a message must be an object with a string 'role'");
    conversation.messages.push_back(std::move(message));
    return {};
}

}  // namespace

skiff_status skiff_conversation_create(skiff_conversation** conversation) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(conversation, "conversation"));
        *conversation = new skiff_conversation;
        return {};
    });
}

void skiff_conversation_free(skiff_conversation* conversation) { delete conversation; }

skiff_status skiff_conversation_add(skiff_conversation* conversation, const char* role, const char* content,
                                    size_t content_size) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(require(conversation, "conversation"));
        SKIFF_TRY(require(role, "role"));
        SKIFF_ASSIGN(const std::string_view text, read_text(content, content_size, "content"));
        SKIFF_TRY(check_utf8(role, "role"));
        SKIFF_TRY(check_utf8(text, "content"));
        SKIFF_TRY(add_message(*conversation, {{"role", role}, {"content", text}}));
        return {};
    });
}

skiff_status skiff_conversation_add_json(skiff_conversation* conversation, const char* message) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(require(conversation, "conversation"));
        SKIFF_TRY(require(message, "message"));
        SKIFF_ASSIGN(nlohmann::ordered_json parsed, parse_bounded_json(message, "the message"));
        SKIFF_TRY(add_message(*conversation, std::move(parsed)));
        return {};
    });
}
