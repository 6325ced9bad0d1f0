// The routes, by the file that holds them. server.cpp gives each its path.
#pragma once

#include "server/prompts.h"

namespace skiff::server {

// openai.cpp
Status openai_chat(Call& call);
Status openai_completion(Call& call);
Status openai_models(Call& call);
Status openai_model(Call& call);
Chat read_openai_chat(const Call& call);
// As both OpenAI's chats and llama-server give them.
Json log_probabilities_json(const Tokenizer& tokenizer, std::span<const SampledToken> tokens);

// responses.cpp
Status openai_response(Call& call);

// anthropic.cpp
Status anthropic_message(Call& call);
Status anthropic_count_tokens(Call& call);

// ollama.cpp
Status ollama_chat(Call& call);
Status ollama_generate(Call& call);
Status ollama_tags(Call& call);
Status ollama_show(Call& call);
Status ollama_version(Call& call);

// llama.cpp
Status llama_completion(Call& call);
Status llama_infill(Call& call);
Status llama_tokenize(Call& call);
Status llama_detokenize(Call& call);
Status llama_apply_template(Call& call);

// embeddings.cpp
Status openai_embeddings(Call& call);
Status ollama_embed(Call& call);
Status ollama_embedding(Call& call);
Status llama_embedding(Call& call);
Status llama_rerank(Call& call);

// monitoring.cpp
Status show_health(Call& call);
Status show_properties(Call& call);
Status show_metrics(Call& call);
Status show_slots(Call& call);
Status change_slot(Call& call);

}  // namespace skiff::server
