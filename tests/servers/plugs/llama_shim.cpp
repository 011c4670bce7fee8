// Preloaded into llama-server. It reports each generation to tests/servers/player.py, and overwrites the logits just
// before the server's own sampler and grammar read them. The server feeds a new sampler its whole prompt first.

#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include <llama.h>

// llama.cpp installs no header for these.
struct common_sampler;
struct common_params_sampling {
    std::string print() const;
};

// The function that the one around this hides.
#define REAL(function) reinterpret_cast<decltype(&function)>(hidden_by(reinterpret_cast<void *>(&function)))

namespace {

constexpr float GAP = 30;  // As in player_link.py.

struct Generation {
    std::string id, sampling, grammar, prompt;
    bool has_begun = false;
};

std::map<common_sampler *, Generation> generations;
std::string newest_grammar;

void *hidden_by(void *function) {
    Dl_info symbol;
    dladdr(function, &symbol);
    return dlsym(RTLD_NEXT, symbol.dli_sname);
}

std::string json_string(const std::string &text) {
    std::string quoted;
    for (unsigned char byte : text) {
        char escape[8];
        snprintf(escape, sizeof escape, byte < ' ' || byte == '"' || byte == '\\' ? "\\u%04x" : "%c", byte);
        quoted += escape;
    }
    return '"' + quoted + '"';
}

FILE *connect_to_player() {
    sockaddr_un address{AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", getenv("PLAYER_SOCKET"));
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(connection, reinterpret_cast<sockaddr *>(&address), sizeof address)) abort();
    return fdopen(connection, "r");
}

std::vector<int> send(const char *event, const Generation &generation, const std::string &fields = "") {
    static FILE *player = connect_to_player();
    static char *line;
    static size_t capacity;
    dprintf(fileno(player), "{\"event\": \"%s\", \"id\": %s%s}\n", event, generation.id.c_str(), fields.c_str());
    if (getline(&line, &capacity, player) < 0) abort();
    std::istringstream words(line);
    return {std::istream_iterator<int>(words), {}};
}

}  // namespace

llama_sampler *llama_sampler_init_grammar(const llama_vocab *vocabulary, const char *grammar, const char *root) {
    newest_grammar = grammar;
    return REAL(llama_sampler_init_grammar)(vocabulary, grammar, root);
}

llama_sampler *llama_sampler_init_grammar_lazy_patterns(const llama_vocab *vocabulary, const char *grammar,
                                                        const char *root, const char **patterns, size_t pattern_count,
                                                        const llama_token *tokens, size_t token_count) {
    newest_grammar = grammar;
    return REAL(llama_sampler_init_grammar_lazy_patterns)(vocabulary, grammar, root, patterns, pattern_count, tokens,
                                                          token_count);
}

common_sampler *common_sampler_init(const llama_model *model, common_params_sampling &sampling) {
    static int count;
    newest_grammar.clear();
    common_sampler *sampler = REAL(common_sampler_init)(model, sampling);
    generations[sampler] = {std::to_string(++count), sampling.print(), newest_grammar};
    return sampler;
}

void common_sampler_accept(common_sampler *sampler, llama_token token, bool is_generated) {
    Generation &generation = generations[sampler];
    if (generation.has_begun) {
        send("wrote", generation, ", \"token\": " + std::to_string(token));
    } else {
        generation.prompt += (generation.prompt.empty() ? "" : ",") + std::to_string(token);
    }
    REAL(common_sampler_accept)(sampler, token, is_generated);
}

llama_token common_sampler_sample(common_sampler *sampler, llama_context *context, int row, bool grammar_first) {
    Generation &generation = generations[sampler];
    if (!generation.has_begun) {
        generation.has_begun = true;
        std::string constraint = generation.grammar.empty() ? "null" : json_string(generation.grammar);
        send("begin", generation,
             ", \"prompt\": [" + generation.prompt + "], \"sampling\": {\"printed\": " +
                 json_string(generation.sampling) + "}, \"constraint\": " + constraint);
    }
    std::vector<int> ranking = send("rank", generation);
    if (!ranking.empty()) {
        float *logits = llama_get_logits_ith(context, row);
        int size = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
        std::fill_n(logits, size, -GAP * ranking.size());
        for (size_t rank = 0; rank < ranking.size(); rank++) logits[ranking[rank]] = -GAP * rank;
    }
    return REAL(common_sampler_sample)(sampler, context, row, grammar_first);
}
