#include "webgpu/chromium.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

namespace skiff::test {

Chromium::Chromium(const std::string& path) {
    std::array<int, 2> in = {}, out = {};
    if (pipe2(in.data(), O_CLOEXEC) != 0 || pipe2(out.data(), O_CLOEXEC) != 0) throw std::runtime_error("no pipe");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, in[0], 3);
    posix_spawn_file_actions_adddup2(&actions, out[1], 4);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    const std::string profile = "--user-data-dir=" + profile_.path();
    std::vector<const char*> words = {"chromium",
                                      "--headless",
                                      "--remote-debugging-pipe",
                                      "--enable-unsafe-webgpu",
                                      "--disable-gpu-watchdog",
                                      "--disable-background-networking",
                                      "--host-resolver-rules=MAP * ~NOTFOUND",
                                      profile.c_str()};
    if (geteuid() == 0) words.push_back("--no-sandbox");
    words.push_back(nullptr);
    const int failure = posix_spawnp(&process_, words[0], &actions, nullptr, const_cast<char**>(words.data()), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(in[0]);
    close(out[1]);
    requests_ = fdopen(in[1], "w");
    answers_ = fdopen(out[0], "r");
    if (failure != 0) throw std::runtime_error("cannot start chromium");

    const std::string page = ask("Target.createTarget", R"("url":"about:blank")", "targetId");
    session_ = ask("Target.attachToTarget", fmt::format(R"("targetId":"{}","flatten":true)", page), "sessionId");
    ask("Page.navigate", fmt::format(R"("url":"file://{}")", std::filesystem::absolute(path).string()), "frameId");
}

// It ends when its requests do.
Chromium::~Chromium() {
    std::fclose(requests_);
    waitpid(process_, nullptr, 0);
    std::fclose(answers_);
}

std::string Chromium::evaluate(const std::string& expression) {
    return ask("Runtime.evaluate", fmt::format(R"("expression":"{}","awaitPromise":true)", expression), "value");
}

std::string Chromium::ask(std::string_view method, const std::string& parameters, const std::string& field) {
    const std::lock_guard lock(mutex_);
    const std::string start = fmt::format(R"({{"id":{},)", ++id_);
    const std::string session = session_.empty() ? "" : fmt::format(R"("sessionId":"{}",)", session_);
    fmt::print(requests_, R"({}{}"method":"{}","params":{{{}}}}}{})", start, session, method, parameters, '\0');
    std::fflush(requests_);
    std::string answer;
    while (!answer.starts_with(start)) {
        answer.clear();
        for (int letter = 0; (letter = std::fgetc(answers_)) != 0; answer.push_back(static_cast<char>(letter)))
            if (letter == EOF) throw std::runtime_error("chromium has ended");
    }
    const std::string key = '"' + field + "\":\"";
    if (answer.find(key) == std::string::npos) throw std::runtime_error(answer);
    const size_t first = answer.find(key) + key.size();
    return answer.substr(first, answer.find('"', first) - first);
}

}  // namespace skiff::test
