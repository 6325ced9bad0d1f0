/* A chat on standard input and output: chat HuggingFaceTB/SmolLM2-135M-Instruct */
#define _POSIX_C_SOURCE 200809L /* for getline() */
#include <skiff.h>
#include <stdio.h>
#include <stdlib.h>

static void check(skiff_status status) {
    if (status == SKIFF_OK) return;
    fprintf(stderr, "error: %s\n", skiff_last_error());
    exit(1);
}

static void answer(skiff_model* model, skiff_conversation* conversation) {
    skiff_stream* stream;
    check(skiff_chat(model, conversation, NULL, &stream));
    const skiff_piece* piece;
    while (check(skiff_stream_next(stream, -1, &piece)), piece) {
        if (piece->kind == SKIFF_PIECE_CONTENT) fwrite(piece->text, 1, piece->text_size, stdout);
        fflush(stdout);
    }
    const skiff_reply* reply;
    check(skiff_stream_finish(stream, &reply));
    check(skiff_conversation_add_json(conversation, reply->message));
    puts(reply->finish == SKIFF_FINISH_CONTEXT_FULL ? " [the context is full]" : "");
    skiff_stream_free(stream);
}

int main(int argc, char** argv) {
    if (argc != 2) return fprintf(stderr, "usage: %s MODEL\n", argv[0]), 2;
    skiff_model* model;
    check(skiff_model_load(argv[1], NULL, &model));
    skiff_conversation* conversation;
    check(skiff_conversation_create(&conversation));

    char* line = NULL;
    size_t capacity = 0;
    for (ssize_t size; fputs("> ", stderr), (size = getline(&line, &capacity, stdin)) > 0;) {
        check(skiff_conversation_add(conversation, "user", line, size - (line[size - 1] == '\n')));
        answer(model, conversation);
    }
    free(line);
    skiff_conversation_free(conversation);
    skiff_model_free(model);
    return 0;
}
