#include "cli/run/line_editor.h"

#include <langinfo.h>
#include <unistd.h>

#include <clocale>
#include <cstring>

#include "base/strings.h"
#include "cli/console.h"

namespace skiff::cli {
namespace {

constexpr int history_size = 1000;

// In the C locale, which containers often have, libedit drops every character outside ASCII.
void choose_utf8_locale() {
    std::setlocale(LC_CTYPE, "");
    if (std::strcmp(nl_langinfo(CODESET), "UTF-8") != 0) std::setlocale(LC_CTYPE, "C.UTF-8");
}

// While this is on, the terminal brackets pasted text, so that its line ends can be told from the Enter key.
void bracket_pastes(std::FILE* screen, bool on) {
    if (!isatty(fileno(screen)) || environment("TERM").value_or("dumb") == "dumb") return;
    std::fputs(on ? "\x1b[?2004h" : "\x1b[?2004l", screen);
    std::fflush(screen);
}

unsigned char insert_paste(EditLine* editor, wint_t /*key*/) {
    constexpr std::wstring_view closing_bracket = L"\x1b[201~";
    std::wstring text;
    while (!text.ends_with(closing_bracket)) {
        wchar_t character = 0;
        if (el_wgetc(editor, &character) != 1) return CC_EOF;
        if (character != L'\0') text += character == L'\r' ? L'\n' : character;
    }
    text.resize(text.size() - closing_bracket.size());
    el_winsertstr(editor, text.c_str());
    return CC_REFRESH;
}

}  // namespace

Result<std::unique_ptr<LineEditor>> LineEditor::open() {
    choose_utf8_locale();
    std::unique_ptr<LineEditor> self(new LineEditor);
    self->screen_ = isatty(STDOUT_FILENO) ? stdout : stderr;
    self->editor_ = el_init("skiff", stdin, self->screen_, stderr);
    self->history_ = history_init();
    if (!self->editor_ || !self->history_) return fail("cannot start the line editor");

    HistEvent event;
    history(self->history_, &event, H_SETSIZE, history_size);
    history(self->history_, &event, H_SETUNIQUE, 1);
    EditLine* editor = self->editor_;
    el_set(editor, EL_CLIENTDATA, self.get());
    el_set(editor, EL_PROMPT, prompt_of);
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_SIGNAL, 1);
    el_set(editor, EL_HIST, history, self->history_);
    el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert pasted text", insert_paste);
    el_set(editor, EL_BIND, "\\e[200~", "insert-paste", nullptr);
    el_set(editor, EL_BIND, "\\e[3~", "ed-delete-next-char", nullptr);
    el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", nullptr);
    el_source(editor, nullptr);
    return self;
}

LineEditor::~LineEditor() {
    if (editor_) el_end(editor_);
    if (history_) history_end(history_);
}

char* LineEditor::prompt_of(EditLine* editor) {
    void* self = nullptr;
    el_get(editor, EL_CLIENTDATA, &self);
    return static_cast<LineEditor*>(self)->prompt_.data();
}

std::optional<std::string> LineEditor::read() {
    const InterruptReads interruptible;
    std::string message;
    for (prompt_ = "> ";; prompt_ = ". ") {
        int size = 0;
        bracket_pastes(screen_, true);
        const char* line = pending_signal() == 0 ? el_gets(editor_, &size) : nullptr;
        bracket_pastes(screen_, false);
        if (!line || pending_signal() != 0) {
            std::fputc('\n', screen_);
            return std::nullopt;
        }
        message += line;
        if (message.ends_with('\n')) message.pop_back();
        if (!message.ends_with('\\')) break;
        message.back() = '\n';
    }
    HistEvent event;
    if (!message.empty()) history(history_, &event, H_ENTER, message.c_str());
    return message;
}

}  // namespace skiff::cli
