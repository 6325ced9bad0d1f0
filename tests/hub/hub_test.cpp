#include "hub/hub.h"

#include <gmock/gmock.h>
#include <sys/file.h>

#include <set>

#include "hub/descriptor.h"
#include "mock_hub.h"
#include "support/text_files.h"

namespace skiff::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Sets environment variables, or with nullptr removes them, until the end of the scope.
class ScopedEnvironment {
public:
    ScopedEnvironment() = default;
    ScopedEnvironment(const ScopedEnvironment&) = delete;
    ~ScopedEnvironment() {
        for (const auto& [name, value] : saved_) assign(name.c_str(), value ? value->c_str() : nullptr);
    }
    void set(const char* name, const char* value) {
        const char* old = std::getenv(name);
        saved_.emplace(name, old ? std::optional<std::string>(old) : std::nullopt);
        assign(name, value);
    }

private:
    static void assign(const char* name, const char* value) { value ? setenv(name, value, 1) : unsetenv(name); }
    std::map<std::string, std::optional<std::string>> saved_;
};

MockHub::Fault reply_with(const HttpReply& replacement) {
    return [=](const HttpRequest&, HttpReply& reply) { reply = replacement; };
}

MockHub::Fault cut_after(size_t bytes) {
    return [=](const HttpRequest&, HttpReply& reply) { reply.cut_after = bytes; };
}

MockHub::Fault redirect_to(const std::string& base) {
    return [=](const HttpRequest& request, HttpReply& reply) {
        reply = {302, "moved", "Location: " + base + request.target + "\r\n"};
    };
}

MockHub::Fault replace_text(const std::string& from, const std::string& to) {
    return [=](const HttpRequest&, HttpReply& reply) { reply.body.replace(reply.body.find(from), from.size(), to); };
}

std::set<std::string> files_under(const std::string& folder) {
    std::set<std::string> found;
    for (const auto& entry : fs::recursive_directory_iterator(folder)) {
        if (!entry.is_directory()) found.insert(entry.path().lexically_relative(folder));
    }
    return found;
}

class Hub : public testing::Test {
protected:
    Hub() {
        variables.set("no_proxy", "*");
        server.publish({{"m.gguf", weights}});
    }

    Result<std::string> fetch(const std::string& quant = "") const {
        return fetch_model("owner/model" + quant, options);
    }
    std::string fetched(const std::string& quant = "") const { return must(read_file(must(fetch(quant)))); }

    // Each file's contents are its name.
    void publish_names(std::initializer_list<std::string> names, char commit_digit = 'a') {
        std::map<std::string, std::string> files;
        for (const std::string& name : names) files[name] = name;
        server.publish(files, commit_digit);
    }

    ScopedEnvironment variables;
    const TemporaryFolder folder;
    MockHub server;
    HubOptions options = {.endpoint = server.url() + "/", .cache = folder / "deep/hub", .first_retry_delay = {}};
    const std::string weights = "0123456789abcdefghijklmnopqrstuvwxyz";
    const std::string repository = options.cache + "/models--owner--model";
    const std::string snapshot = repository + "/snapshots/" + std::string(40, 'a');
    const std::string blob = repository + "/blobs/" + sha256_of(weights);
};

TEST_F(Hub, FillsTheStandardCacheOnce) {
    server.publish({{"sub dir/m#1?.gguf", weights}});
    const std::string path = must(fetch());
    EXPECT_EQ(path, snapshot + "/sub dir/m#1?.gguf");
    EXPECT_EQ(fs::read_symlink(path).string(), "../../../blobs/" + sha256_of(weights));
    EXPECT_EQ(must(read_file(repository + "/refs/main")), std::string(40, 'a'));
    EXPECT_EQ(fetched(), weights);

    server.publish({{"renamed.gguf", weights}}, 'b');
    EXPECT_EQ(fetched(), weights);
    EXPECT_EQ(must(read_file(repository + "/refs/main")), std::string(40, 'b'));
    EXPECT_EQ(server.requests("/resolve/").size(), 1);
}

TEST_F(Hub, ChoosesAQuant) {
    publish_names({"m-BF16.gguf", "m.f16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-IQ4_XS.gguf", "m_q8_0.gguf",
                   "mmproj-F32.gguf", "imatrix.gguf", "README.md"});
    EXPECT_EQ(fetched(), "m-Q4_K_M.gguf");
    EXPECT_EQ(fetched(":Q8_0"), "m_q8_0.gguf");
    EXPECT_EQ(fetched(":F16"), "m.f16.gguf");
    EXPECT_EQ(fetched(":bf16"), "m-BF16.gguf");
    EXPECT_EQ(fetched(":ud-q4_k_m"), "m-UD-Q4_K_M.gguf");
    for (const char* absent : {":Q4_K", ":Q4_XS", ":F32"})
        EXPECT_TRUE(fails_with(fetch(absent), "available: BF16, IQ4_XS, Q4_K_M, f16, q8_0"));
    options.file = "m-IQ4_XS.gguf";
    EXPECT_EQ(fetched(), "m-IQ4_XS.gguf");
    options.file = "absent.gguf";
    EXPECT_TRUE(fails_with(fetch(), "absent.gguf is missing"));

    options.file = "";
    publish_names({"m-F16.gguf", "m-IQ1_S.gguf", "m-Q8_0.gguf", "mmproj-Q4_K_M.gguf"});
    EXPECT_EQ(fetched(), "m-Q8_0.gguf");
}

TEST_F(Hub, TakesEveryPartOfASplitModel) {
    publish_names({"Q6_K/m-00001-of-00002.gguf", "Q6_K/m-00002-of-00002.gguf", "m-Q8_0-00001-of-00002.gguf"});
    EXPECT_EQ(fetched(":Q6_K"), "Q6_K/m-00001-of-00002.gguf");
    EXPECT_TRUE(fails_with(fetch(":Q8_0"), "m-Q8_0-00002-of-00002.gguf is missing"));
    EXPECT_THAT(files_under(snapshot), ElementsAre("Q6_K/m-00001-of-00002.gguf", "Q6_K/m-00002-of-00002.gguf"));
}

TEST_F(Hub, TakesOnlyWhatAFolderNeeds) {
    server.publish({{"config.json", "hello\n"},
                    {"tokenizer.json", "t"},
                    {"chat_template.jinja", ""},
                    {"vocab.json", "v"},
                    {"model.safetensors.index.json", R"({"weight_map":{"x":"a.safetensors","y":"b.safetensors"}})"},
                    {"a.safetensors", "a"},
                    {"b.safetensors", "b"},
                    {"consolidated.safetensors", "c"},
                    {"pytorch_model.bin", "p"}});
    EXPECT_EQ(must(fetch()), snapshot);
    EXPECT_THAT(files_under(snapshot), ElementsAre("a.safetensors", "b.safetensors", "chat_template.jinja",
                                                   "config.json", "model.safetensors.index.json", "tokenizer.json"));
    EXPECT_TRUE(fs::exists(repository + "/blobs/ce013625030ba8dba906f756967f9e9ca394464a"));  // git hash-object
    EXPECT_TRUE(fails_with(fetch(":Q4_0"), "no GGUF files"));

    options.offline = true;
    EXPECT_EQ(must(fetch()), snapshot);
    fs::remove(repository + "/blobs/" + sha256_of("b"));
    EXPECT_TRUE(fails_with(fetch(), "b.safetensors is missing"));
}

TEST_F(Hub, TakesTheModulesOfSentenceTransformers) {
    publish_names({"config.json", "model.safetensors", "modules.json", "sentence_bert_config.json",
                   "1_Pooling/config.json", "onnx/config.json"});
    EXPECT_THAT(files_under(must(fetch())), ElementsAre("1_Pooling/config.json", "config.json", "model.safetensors",
                                                        "modules.json", "sentence_bert_config.json"));
}

TEST_F(Hub, SaysWhenARepositoryHasNoModel) {
    publish_names({"config.json", "pytorch_model.bin", "mmproj-F16.gguf"});
    EXPECT_TRUE(fails_with(fetch(), "neither a GGUF model nor model.safetensors"));
}

TEST_F(Hub, ResumesACutConnectionAsOftenAsItGetsFurther) {
    server.inject("/resolve/", 8, cut_after(4));
    EXPECT_EQ(fetched(), weights);
    EXPECT_EQ(server.requests("/resolve/").back().headers["range"], "bytes=32-");
}

TEST_F(Hub, RetriesARedirectThatIsCut) {
    server.inject("/resolve/", 1, [](const HttpRequest& request, HttpReply& reply) {
        redirect_to("")(request, reply);
        reply.cut_after = 2;
    });
    EXPECT_EQ(fetched(), weights);
}

TEST_F(Hub, ResumesAnEarlierRun) {
    server.inject("/resolve/", 1, cut_after(10));
    server.inject("/resolve/", 4, reply_with({0}));
    EXPECT_TRUE(fails_with(fetch(), "cannot download m.gguf"));
    EXPECT_THAT(files_under(repository), ElementsAre("blobs/" + sha256_of(weights) + ".incomplete"));
    EXPECT_EQ(fetched(), weights);
    EXPECT_EQ(server.requests("/resolve/").back().headers["range"], "bytes=10-");
}

TEST_F(Hub, RecoversFromWhateverWasLeftBehind) {
    for (const std::string& left :
         {std::string("wrong"), weights, weights + "more", std::string(weights.size(), 'x')}) {
        fs::remove_all(repository);
        put_file(blob + ".incomplete", left);
        EXPECT_EQ(fetched(), weights);
    }
    put_file(blob, "cut");
    EXPECT_EQ(fetched(), weights);
}

TEST_F(Hub, StartsOverWhenTheServerIgnoresTheRange) {
    put_file(blob + ".incomplete", "01234");
    server.inject("/resolve/", 1, reply_with({200, weights}));
    EXPECT_EQ(fetched(), weights);
    EXPECT_EQ(server.requests("/resolve/").size(), 1);
}

TEST_F(Hub, KeepsNothingThatFailsItsChecksum) {
    server.inject("/resolve/", 1, replace_text("abc", "abd"));
    EXPECT_TRUE(fails_with(fetch(), "checksum"));
    publish_names({"config.json", "model.safetensors"});
    server.inject("/resolve/", 1, replace_text("json", "JSON"));
    EXPECT_TRUE(fails_with(fetch(), "config.json: it arrived damaged"));
    EXPECT_THAT(files_under(repository), IsEmpty());
}

TEST_F(Hub, RefusesAnAnswerOfTheWrongExtent) {
    server.inject("/resolve/", 1, reply_with({200, weights + "more"}));
    EXPECT_TRUE(fails_with(fetch(), "more than the 36 bytes"));
    server.inject("/resolve/", 1, reply_with({206, "567", "Content-Range: bytes 5-7/36\r\n"}));
    EXPECT_TRUE(fails_with(fetch(), "when asked to start at 0"));
    server.inject("/tree/", 1, replace_text("36}", "9000000000000000000}"));
    EXPECT_TRUE(fails_with(fetch(), "disk space"));
}

TEST_F(Hub, RetriesBusyServersButNotForever) {
    server.inject("/revision/", 2, reply_with({429, "slow down", "Retry-After: 0\r\n"}));
    server.inject("/tree/", 1, cut_after(5));
    server.inject("/resolve/", 5 + 2, reply_with({503, "busy"}));
    EXPECT_TRUE(fails_with(fetch(), "HTTP 503"));
    EXPECT_EQ(server.requests("/resolve/").size(), 5);
    EXPECT_EQ(fetched(), weights);
}

TEST_F(Hub, EveryRequestSurvivesEachPassingFault) {
    server.publish({{"a.txt", "a"}, {"b.txt", "b"}, {"m.gguf", weights}});
    std::vector<MockHub::Fault> faults = {cut_after(0), cut_after(5)};
    for (const int status : {0, 408, 429, 500, 502, 503, 504}) faults.push_back(reply_with({status, "busy"}));
    for (const char* part : {"/revision/", "/tree/", "cursor=1", "/resolve/"}) {
        for (size_t i = 0; i < faults.size(); i++) {
            SCOPED_TRACE(fmt::format("fault {} in {}", i, part));
            fs::remove_all(repository);
            const size_t before = server.requests().size();
            server.inject(part, 2, faults[i]);
            EXPECT_EQ(fetched(), weights);
            EXPECT_EQ(server.requests().size() - before, 4 + 2);
        }
    }
}

TEST_F(Hub, WaitsAsLongAsTheServerAsks) {
    server.inject("/resolve/", 1, reply_with({429, "", "Retry-After: 1\r\n"}));
    const auto start = std::chrono::steady_clock::now();
    EXPECT_EQ(fetched(), weights);
    EXPECT_TRUE(std::chrono::steady_clock::now() - start >= std::chrono::seconds(1));
}

TEST_F(Hub, FollowsEveryKindOfRedirect) {
    for (const int status : {301, 302, 303, 307, 308}) {
        fs::remove_all(repository);
        const std::string moved = fmt::format("/moved{}", status);
        for (const char* part : {"/revision/", "/tree/", "/resolve/"}) {
            server.inject(part, 1, [moved, status](const HttpRequest& request, HttpReply& reply) {
                redirect_to(moved)(request, reply);
                reply.status = status;
            });
        }
        EXPECT_EQ(fetched(), weights) << status;
        EXPECT_EQ(server.requests(moved).size(), 3) << status;
    }
}

TEST_F(Hub, ReadsEveryPageOfAListingButNotWithoutEnd) {
    publish_names({"a-00001-of-00002.gguf", "a-00001.txt", "a-00002-of-00002.gguf", "b.txt", "z-Q8_0.gguf"});
    server.inject("/tree/", 1, [](const HttpRequest& request, HttpReply& reply) {
        reply.headers = "Link: </first>; rel=\"prev\", <" + request.target + "&cursor=1>; rel=\"next\"\r\n";
    });
    EXPECT_EQ(fetched(), "z-Q8_0.gguf");
    EXPECT_EQ(server.requests("/tree/").size(), 3);
    EXPECT_EQ(fetched(":a"), "a-00001-of-00002.gguf");

    fs::remove_all(repository);
    server.inject("/tree/", 1000, [](const HttpRequest& request, HttpReply& reply) {
        reply = {200, "[]", "Link: <" + request.target + ">; rel=\"next\"\r\n"};
    });
    EXPECT_TRUE(fails_with(fetch(), "more than 1000 pages"));
}

TEST_F(Hub, RefusalsSayWhatToDo) {
    const std::pair<HttpReply, std::string> cases[] = {
        {{401}, "private or gated, set HF_TOKEN"},
        {{403, "", "X-Error-Message: Access is restricted\r\n"}, "(Access is restricted): if the model is gated, ask"},
        {{404}, "HTTP 404: check the name"},
        {{429, "", "Retry-After: 3600\r\n"}, "too many requests"},
        {{200, "<html>Sign in to the network"}, "not JSON"},
        {{200, "[]"}, "no valid commit"},
    };
    for (const auto& [reply, message] : cases) {
        server.inject("/revision/", 1, reply_with(reply));
        EXPECT_TRUE(fails_with(fetch(), message)) << message;
    }
    server.inject("/tree/", 1, replace_text(sha256_of(weights), std::string(64, '*')));
    EXPECT_TRUE(fails_with(fetch(), "gated"));
    options.token = "secret";
    server.inject("/revision/", 1, reply_with({401}));
    EXPECT_TRUE(fails_with(fetch(), "that the token (HF_TOKEN) is valid"));
}

TEST_F(Hub, TheTokenGoesOnlyToTheEndpoint) {
    MockHub storage;
    storage.publish({{"m.gguf", weights}});
    options.token = "secret";
    server.inject("/revision/", 1, redirect_to("/renamed"));
    server.inject("/tree/", 1, [&](const HttpRequest& request, HttpReply& reply) {
        reply = {200, "[]", "Link: <" + storage.url() + request.target + ">; rel=\"next\"\r\n"};
    });
    server.inject("/resolve/", 2, redirect_to(storage.url()));
    storage.inject("/resolve/", 1, cut_after(10));
    EXPECT_EQ(fetched(), weights);
    EXPECT_EQ(server.requests("/renamed/").size(), 1);
    for (HttpRequest& request : server.requests()) EXPECT_EQ(request.headers["authorization"], "Bearer secret");
    ASSERT_EQ(storage.requests().size(), 3);
    for (const HttpRequest& request : storage.requests()) EXPECT_FALSE(request.headers.contains("authorization"));
    EXPECT_EQ(storage.requests().back().headers["range"], "bytes=10-");
}

TEST_F(Hub, TheTokenDoesNotGoToAnotherHostOnTheSamePort) {
    MockHub other("127.0.0.2", server.port());
    other.publish({{"m.gguf", weights}});
    options.token = "secret";
    for (const char* part : {"/revision/", "/tree/", "/resolve/"}) server.inject(part, 1, redirect_to(other.url()));
    other.inject("/resolve/", 1, redirect_to(""));
    EXPECT_EQ(fetched(), weights);
    ASSERT_EQ(other.requests().size(), 4);
    for (const HttpRequest& request : other.requests()) EXPECT_FALSE(request.headers.contains("authorization"));
}

TEST_F(Hub, RefusesEndlessAndNonHttpRedirects) {
    server.inject("/resolve/", 11, redirect_to(""));
    EXPECT_TRUE(fails_with(fetch(), "redirected more than 10 times"));
    server.inject("/resolve/", 1,
                  reply_with({302, "", "Location: file://" + put_file(folder / "local", weights) + "\r\n"}));
    EXPECT_TRUE(fails_with(fetch(), "not an http or https address"));
}

TEST_F(Hub, NothingFromTheServerLeadsOutOfTheCache) {
    for (const std::string& name : {std::string("../../../../m.gguf"), folder / "m.gguf", std::string("a/./m.gguf")}) {
        publish_names({name});
        EXPECT_TRUE(fails_with(fetch(), "unsafe file name")) << name;
    }
    server.publish({{"m.gguf", weights}});
    server.inject("/tree/", 1, replace_text(sha256_of(weights), "../../../m"));
    EXPECT_TRUE(fails_with(fetch(), "no valid checksum"));
    server.inject("/revision/", 1, replace_text("aaaaaaaaa", "../../../"));
    EXPECT_TRUE(fails_with(fetch(), "no valid commit"));
    EXPECT_THAT(files_under(folder.path()), IsEmpty());
}

TEST_F(Hub, NoWayOfNamingAFileLeadsOutOfTheCache) {
    // The mock puts names into its JSON as they are.
    for (const char* name : {R"(..\\m.gguf)", R"(..\u0000/m.gguf)", R"(m\n.gguf)", R"(\u002e\u002e/m.gguf)"}) {
        publish_names({name});
        EXPECT_TRUE(fails_with(fetch(), "unsafe file name")) << name;
    }
    publish_names({"config.json", "model.safetensors", "modules.json", "1/../../../../../config.json"});
    EXPECT_TRUE(fails_with(fetch(), "unsafe file name"));

    const std::string shard = "../../../../a.safetensors";
    std::map<std::string, std::string> files = {
        {"config.json", "c"}, {"model.safetensors.index.json", R"({"weight_map":{"x":")" + shard + "\"}}"}};
    server.publish(files);
    EXPECT_TRUE(fails_with(fetch(), shard + " is missing"));
    files[shard] = "a";
    server.publish(files);
    EXPECT_TRUE(fails_with(fetch(), "unsafe file name"));

    for (const std::string& path : files_under(folder.path())) EXPECT_THAT(path, testing::StartsWith("deep/hub/"));
}

TEST_F(Hub, ChecksItsArgumentsBeforeAnyRequest) {
    for (const char* name :
         {"", "owner/", "/model", "a/b/c", "../model", "owner/model:", "owner/a b", "a--b/c", "a/b?x"})
        EXPECT_TRUE(fails_with(fetch_model(name, options), "write OWNER/NAME")) << name;
    options.token = "two\nlines";
    EXPECT_TRUE(fails_with(fetch(), "check HF_TOKEN"));
    options.endpoint = "not an address";
    EXPECT_TRUE(fails_with(fetch(), "HF_ENDPOINT"));
    EXPECT_THAT(server.requests(), IsEmpty());
}

TEST_F(Hub, OfflineUsesAnySnapshotAndNoNetwork) {
    options.offline = true;
    EXPECT_TRUE(fails_with(fetch(), "HF_HUB_OFFLINE"));
    put_file(snapshot + "/m-Q4_0.gguf", "main");
    put_file(repository + "/snapshots/" + std::string(40, 'b') + "/m-Q4_0.gguf", "other");
    put_file(repository + "/snapshots/" + std::string(40, 'b') + "/m-Q8_0.gguf", "other");
    put_file(repository + "/refs/main", std::string(40, 'a'));
    EXPECT_EQ(fetched(), "main");
    EXPECT_EQ(fetched(":Q8_0"), "other");
    EXPECT_TRUE(fails_with(fetch(":F16"), "available: Q4_0"));
    EXPECT_THAT(server.requests(), IsEmpty());
}

TEST_F(Hub, FallsBackToTheCacheAtOnceAndSaysSo) {
    must(fetch());
    server.inject("", 100, reply_with({0}));
    testing::internal::CaptureStderr();
    const auto path = fetch();
    EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("using the cached copy of owner/model"));
    EXPECT_EQ(must(path), snapshot + "/m.gguf");
    EXPECT_EQ(server.requests("/revision/").size(), 2);
    EXPECT_TRUE(fails_with(fetch(":Q8_0"), "the connection to " + server.url() + " failed"));
}

TEST_F(Hub, WaitsForAnotherDownloaderOfTheSameFile) {
    const hub::Descriptor lock(
        put_file(options.cache + "/.locks/models--owner--model/" + sha256_of(weights) + ".lock", ""));
    ASSERT_EQ(flock(lock.get(), LOCK_EX), 0);
    std::thread other([&] {
        while (!fs::exists(repository + "/blobs")) std::this_thread::yield();
        put_file(blob, weights);
        flock(lock.get(), LOCK_UN);
    });
    const auto path = fetch();
    fs::create_directories(repository + "/blobs");
    other.join();
    EXPECT_EQ(must(read_file(must(path))), weights);
    EXPECT_THAT(server.requests("/resolve/"), IsEmpty());
}

TEST_F(Hub, StopsWhileItWaits) {
    const auto stops_soon = [&] {
        using Clock = std::chrono::steady_clock;
        const Clock::time_point start = Clock::now();
        options.should_stop = [start] { return Clock::now() - start > std::chrono::milliseconds(200); };
        return !fetch().ok() && Clock::now() - start < std::chrono::seconds(30);
    };
    server.inject("/resolve/", 1, reply_with({429, "", "Retry-After: 60\r\n"}));
    EXPECT_TRUE(stops_soon());

    const hub::Descriptor lock(
        put_file(options.cache + "/.locks/models--owner--model/" + sha256_of(weights) + ".lock", ""));
    ASSERT_EQ(flock(lock.get(), LOCK_EX), 0);
    EXPECT_TRUE(stops_soon());
}

TEST_F(Hub, GoesThroughAProxy) {
    MockHub proxy;
    proxy.publish({{"m.gguf", "by proxy"}});
    variables.set("no_proxy", nullptr);
    variables.set("NO_PROXY", nullptr);
    variables.set("http_proxy", proxy.url().c_str());
    EXPECT_EQ(fetched(), "by proxy");
    EXPECT_THAT(server.requests(), IsEmpty());
}

TEST_F(Hub, ReadsTheStandardVariables) {
    for (const char* name :
         {"HF_HOME", "XDG_CACHE_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH",
          "HUGGING_FACE_HUB_TOKEN", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_ENDPOINT", "TRANSFORMERS_OFFLINE"})
        variables.set(name, nullptr);
    variables.set("HOME", folder.path().c_str());
    variables.set("HF_HUB_OFFLINE", "0");
    HubOptions found = HubOptions::from_environment();
    EXPECT_EQ(found.cache, folder / ".cache/huggingface/hub");
    EXPECT_EQ(found.token, "");
    EXPECT_FALSE(found.offline);

    put_file(folder / "hf/token", "saved\n");
    variables.set("HF_HOME", "~/hf");
    found = HubOptions::from_environment();
    EXPECT_EQ(found.cache, folder / "hf/hub");
    EXPECT_EQ(found.token, "saved");

    variables.set("HF_HUB_CACHE", "~/models");
    variables.set("HF_TOKEN", "given");
    variables.set("HF_ENDPOINT", server.url().c_str());
    variables.set("HF_HUB_OFFLINE", "True");
    variables.set("SSL_CERT_FILE", "company.pem");
    found = HubOptions::from_environment();
    EXPECT_EQ(found.cache, folder / "models");
    EXPECT_EQ(found.token, "given");
    EXPECT_EQ(found.endpoint, server.url());
    EXPECT_EQ(found.ca_file, "company.pem");
    EXPECT_TRUE(found.offline);
}

}  // namespace
}  // namespace skiff::test
