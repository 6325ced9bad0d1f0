#include "hub/listing.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace skiff::hub {
namespace {

using nlohmann::json;

constexpr size_t max_page_bytes = 32 << 20;
constexpr int max_pages = 1000;

bool is_hex(std::string_view text, size_t digits) {
    return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

struct Page {
    json body;
    std::string next;
};

Result<Page> get_page(HttpClient& client, const std::string& url, bool retry) {
    for (int failures = 1;; failures++) {
        std::string text;
        const Response response = client.get(url, 0, [&](const Response&, std::string_view piece) -> Status {
            text += piece;
            if (text.size() > max_page_bytes) return fail("the list of files is over {}", format_bytes(max_page_bytes));
            return {};
        });
        if (response.failure && retry && client.wait_to_retry(response, failures)) continue;
        if (response.failure) return *response.failure;
        Page page = {json::parse(text, nullptr, false), next_page(response)};
        if (page.body.is_discarded())
            return fail("the server's answer is not JSON; check HF_ENDPOINT and any proxy: {}", printable(text, 60));
        return page;
    }
}

std::string text_field(const json& object, const char* name) {
    const auto found = object.find(name);
    return found != object.end() && found->is_string() ? found->get<std::string>() : "";
}

Status add_files(const json& entries, Listing& listing) {
    if (!entries.is_array()) return fail("the server's list of files is malformed");
    for (const json& entry : entries) {
        if (text_field(entry, "type") != "file") continue;
        const bool in_lfs = entry.contains("lfs") && entry["lfs"].is_object();
        const json& contents = in_lfs ? entry["lfs"] : entry;
        const std::string name = text_field(entry, "path");
        const auto size = contents.find("size");
        if (size == contents.end() || !size->is_number_unsigned() || size->get<int64_t>() < 0)
            return fail("the server's list of files gives no size for {}", printable(name));
        listing.files[name] = {size->get<int64_t>(), text_field(contents, "oid"), in_lfs};
    }
    return {};
}

}  // namespace

Result<Listing> list_repository(HttpClient& client, const std::string& repository, bool retry) {
    const std::string api = fmt::format("{}/api/models/{}", client.endpoint(), repository);
    SKIFF_ASSIGN(const Page revision, get_page(client, api + "/revision/main", retry));
    Listing listing = {.commit = text_field(revision.body, "sha")};
    if (!is_commit(listing.commit)) return fail("the server names no valid commit for the main branch");

    std::string url = fmt::format("{}/tree/{}?recursive=true", api, listing.commit);
    for (int pages = 0; !url.empty(); pages++) {
        if (pages == max_pages) return fail("the list of files has more than {} pages", max_pages);
        SKIFF_ASSIGN(const Page page, get_page(client, url, retry));
        SKIFF_TRY(add_files(page.body, listing));
        url = page.next;
    }
    return listing;
}

Status check_file(const std::string& name, const RemoteFile& file) {
    const std::string path = "/" + name + "/";
    const auto has = [&](const char* part) { return path.find(part) != std::string::npos; };
    if (has("//") || has("/./") || has("/../") || has("\\") || printable(name, name.size()) != name)
        return fail("the server lists the unsafe file name \"{}\"", printable(name));
    // The hub masks the hashes of a gated model's files.
    if (file.hash.starts_with('*'))
        return fail("the model is gated: ask for access on its page, and set HF_TOKEN to a token that may read it");
    if (!is_hex(file.hash, file.in_lfs ? 64 : 40)) return fail("the server gives no valid checksum for {}", name);
    return {};
}

bool is_commit(std::string_view text) { return is_hex(text, 40); }

}  // namespace skiff::hub
