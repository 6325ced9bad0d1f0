#include "hub/hub.h"

#include "base/log.h"
#include "hub/cache.h"
#include "hub/download.h"
#include "hub/selection.h"

namespace skiff {
namespace {

using namespace hub;

// Each quant may have been fetched at another commit, so every snapshot is tried.
Result<std::string> find_cached(const Request& request, const RepositoryCache& cache) {
    std::optional<Error> first_error;
    for (const std::string& commit : cache.commits()) {
        const auto path = [&](const std::string& name) -> Result<std::string> { return cache.path(commit, name); };
        const auto entry = gather_model(request, cache.names(commit), path);
        if (entry) return path(*entry);
        if (!first_error) first_error = entry.error();
    }
    return first_error.value_or(Error{"it has not been downloaded"});
}

Result<std::string> download_model(const Request& request, const Listing& listing, HttpClient& client,
                                   const RepositoryCache& cache, const HubOptions& options) {
    const auto fetch_file = [&](const std::string& name) -> Result<std::string> {
        const RemoteFile& file = listing.files.at(name);
        const std::string url = fmt::format("{}/{}/resolve/{}/{}", client.endpoint(), request.repository,
                                            listing.commit, escape_url_path(name));
        SKIFF_TRY(cache.add(listing.commit, name, file, options, [&](const std::string& blob) -> Status {
            log_message(LogLevel::info, "downloading {} from {}", name, request.repository);
            const Status done =
                download(client, url, file, blob, options.show_progress ? name.substr(name.rfind('/') + 1) : "");
            return done ? done : done.error().within("cannot download " + name);
        }));
        return cache.path(listing.commit, name);
    };
    std::set<std::string> names;
    for (const auto& [name, file] : listing.files) names.insert(name);
    SKIFF_ASSIGN(const std::string entry, gather_model(request, names, fetch_file));
    SKIFF_TRY(cache.set_main(listing.commit));
    return cache.path(listing.commit, entry);
}

Result<std::string> fetch(const Request& request, const HubOptions& options) {
    const RepositoryCache cache(options.cache, request.repository);
    Result<std::string> cached = find_cached(request, cache);
    if (options.offline && !cached)
        return cached.error().within(
            fmt::format("not in the cache {}, and offline mode (HF_HUB_OFFLINE) is on", options.cache));
    if (options.offline) return cached;

    SKIFF_ASSIGN(HttpClient client, HttpClient::create(options));
    // With a copy at hand, nobody wants to sit through retries.
    const auto listing = list_repository(client, request.repository, !cached);
    if (listing) return download_model(request, *listing, client, cache, options);
    if (!cached || options.stopped()) return listing.error();
    log_message(LogLevel::warning, "using the cached copy of {}, since {}", request.repository,
                listing.error().message);
    return cached;
}

}  // namespace

Result<std::string> fetch_model(std::string_view name, const HubOptions& options) {
    SKIFF_ASSIGN(const Request request, parse_request(name, options.file));
    Result<std::string> path = fetch(request, options);
    if (!path) return path.error().within(request.repository);
    return path;
}

}  // namespace skiff
