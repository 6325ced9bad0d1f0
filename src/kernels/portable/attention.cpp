// Attention on stored blocks. A band holds rows of one sequence that share a cache head, and a tile is a page.
#include <algorithm>
#include <limits>

#include "kernels/portable/flash_dots.h"
#include "kernels/portable/flash_runs.h"
#include "kernels/portable/kernels.h"

namespace skiff::portable {
namespace {

using op::Attention;

static_assert(flash_keys == page_tokens);

// The class that multiplies: FlashBand, TiledBand, DottedBand or RunBand.
enum class Method { floats, tiles, row_dots, runs };

struct PagedSizes : FlashSizes {
    int64_t cache_heads, sharing;  // `sharing` heads read each cache head
    int64_t bands;                 // an upper bound
    Method method = Method::floats;

    int rows() const { return method == Method::runs ? RunBand::rows : band_rows(); }
};

// Each four rows decode the keys again, which matrix tiles soon beat.
int64_t most_run_rows(const Job& job) { return job.gpu.matrix_tiles ? 8 : 32; }

PagedSizes sizes_for(const Job& job) {
    const int64_t heads = job.output().size(1), tokens = job.output().shape[0].bound(job.bounds);
    const int64_t cache_heads = job.input(Attention::keys).size(1);
    PagedSizes sizes = {{}, cache_heads, heads / cache_heads};

    const int64_t queries = job.output().shape[0].is_symbol() ? std::min(tokens, job.bounds.sequence_tokens) : tokens;
    const TensorType& values = job.input(job.node.as<Attention>()->value_slot());
    const Tuning& tuning = job.gpu.tuning;
    const int64_t all_rows = queries * sizes.sharing;
    const bool is_few = all_rows < 64;
    const int64_t wanted_rows = tuning.band_rows ? std::min<int64_t>(all_rows, tuning.band_rows) : all_rows;
    if (is_few && DottedBand::suits(job, job.input(Attention::keys), values)) {
        sizes.method = Method::row_dots;
    } else if (all_rows <= most_run_rows(job) && RunBand::suits(job, job.input(Attention::keys), values)) {
        sizes.method = Method::runs;
    } else if (const auto rows = TiledBand::choose_rows(job, job.input(Attention::keys), values, wanted_rows)) {
        sizes.method = Method::tiles;
        sizes.team_rows = *rows / flash_teams;
    } else if (!is_few) {
        sizes.team_rows = static_cast<int>(std::min<int64_t>(most_team_rows(job), wanted_rows / flash_teams));
    }
    if (sizes.band_rows() <= tile_size && is_few) sizes.head_parts = tuning.head_parts;
    const int64_t sequences = job.input(Attention::sequences).shape[0].bound(job.bounds);
    sizes.bands = tokens * sizes.sharing / sizes.rows() + sequences;

    if (!job.gpu.reference_attention) {
        const int64_t busy = std::max<int64_t>((sizes.bands - sequences) * sizes.cache_heads, sizes.cache_heads);
        const int64_t pages = job.input(Attention::page_table).shape[0].bound(job.bounds);
        // Tall bands on tiles take most of a compute unit's registers.
        const int usual = sizes.method == Method::tiles && sizes.band_rows() > tile_size ? 2 : 4;
        const int64_t room = (tuning.key_splits && is_few ? tuning.key_splits : usual) * job.gpu.compute_units;
        sizes.splits = static_cast<int>(std::clamp<int64_t>(std::min(room / busy, pages), 1, 64));
    }
    return sizes;
}

// A workgroup's rows. Rows count from the sequence's start, the heads of one query after another.
struct Band {
    U32 first_token, first_position, length, first_entry;  // of the sequence
    U32 cache_head;
    U32 first_row, end_row;
};

Launch start_launch(const Job& job, const PagedSizes& sizes) {
    switch (sizes.method) {
        case Method::tiles: return {job, "attention_tiles", TiledBand::group_size(sizes, job.gpu.subgroup_size)};
        case Method::row_dots: return {job, "attention_dots", DottedBand::group_size};
        case Method::runs: return {job, "attention_runs", RunBand::group_size(job, job.input(Attention::keys))};
        case Method::floats: break;
    }
    return {job, "attention", flash_group_size};
}

class BandKernel {
public:
    BandKernel(const Attention& op, const Job& job, const PagedSizes& sizes)
        : op_(op),
          job_(job),
          sizes_(sizes),
          launch_(start_launch(job, sizes)),
          keys_(launch_, job, Attention::keys),
          values_(op.latent_size ? keys_ : Matrix(launch_, job, Attention::values)),
          sequences_(launch_.input<U32>(Attention::sequences)),
          page_table_(launch_.input<U32>(Attention::page_table)),
          bias_(launch_.optional_input<F32>(Attention::bias)),
          slopes_(launch_.optional_input<F32>(Attention::slopes)) {
        constexpr int queries = Attention::queries, sinks = Attention::sinks;
        switch (sizes.method) {
            case Method::tiles: tiled_.emplace(launch_, job, sizes, queries, sinks, keys_, values_); break;
            case Method::row_dots: dotted_.emplace(launch_, job, sizes, queries, sinks, keys_, values_); break;
            case Method::runs: runs_.emplace(launch_, job, sizes, queries, sinks, keys_, values_); break;
            case Method::floats: flash_.emplace(launch_, job, sizes, queries, sinks); break;
        }
    }

    PortableLaunch record() {
        const U32 sequence_count = launch_.real_size(job_.input(Attention::sequences).shape[0]);
        when(sequence_count > 0, [&] {
            const Band band = find_band(sequence_count);
            when(band.first_row < band.end_row, [&] { attend(band); });
        });
        return launch_.finish(sizes_.bands * sizes_.cache_heads, sizes_.splits);
    }

private:
    // Numbering each sequence's bands from here leaves room for all of them, with no prefix sum.
    U32 first_band_of(U32 sequence) const {
        return sequences_[sequence * 4] * sizes_.sharing / sizes_.rows() + sequence;
    }

    Band find_band(U32 sequence_count) const {
        const U32 number = workgroup_index() / sizes_.cache_heads;
        Var<U32> sequence(0);
        loop(1, sequence_count, 1, [&](U32 next) { sequence = choose(first_band_of(next) <= number, next, sequence); });
        const auto [first_token, token_count, length, first_entry] = sequences_.load4(sequence * 4);
        const U32 first_row = (number - first_band_of(sequence)) * sizes_.rows();
        return {.first_token = first_token,
                .first_position = length - token_count,
                .length = length,
                .first_entry = first_entry,
                .cache_head = workgroup_index() % sizes_.cache_heads,
                .first_row = first_row,
                .end_row = min(first_row + sizes_.rows(), token_count * sizes_.sharing)};
    }

    FlashRow row_at(const Band& band, U32 place) const {
        const U32 row = min(band.first_row + place, band.end_row - 1), query = row / sizes_.sharing;
        return {band.first_row + place < band.end_row, band.first_token + query,
                band.cache_head * sizes_.sharing + row % sizes_.sharing, band.first_position + query};
    }

    // Positions are signed: without a causal mask there may be more queries than keys.
    I32 first_visible(const FlashRow& row) const {
        return op_.window ? max(I32(row.position) - (op_.window - 1), 0) : 0;
    }
    I32 end_visible(const Band& band, const FlashRow& row) const {
        return op_.causal ? I32(row.position) + 1 : I32(band.length);
    }

    void attend(const Band& band) const {
        const U32 first_key = U32(first_visible(row_at(band, 0)));
        const U32 end_key = U32(max(end_visible(band, row_at(band, sizes_.rows())), 0));
        const auto own_row = [&](U32 place) { return row_at(band, place); };
        // Splits take the pages in turn. `meet` gets a page's first row in the planes, its first key and its scores.
        const auto walk = [&](const auto& meet) {
            loop(first_key / page_tokens + workgroup_id(2), ceil_div(end_key, page_tokens), workgroup_count(2),
                 [&](U32 entry) {
                     const Index page = page_table_[band.first_entry + entry];
                     const U32 page_key = entry * page_tokens;
                     meet((page * sizes_.cache_heads + band.cache_head) * page_tokens, page_key,
                          [&](const FlashRow& row, U32 key, F32 product) {
                              return score_for(band, row, page_key + key, product);
                          });
                 });
        };
        const auto walk_pages = [&](const TiledBand::Meet& meet) {
            walk([&](Index page_row, U32 page_key, const auto& score) {
                const U32 least = max(first_key, page_key) - page_key, most = end_key - 1 - page_key;
                meet({[&](U32 key) { return page_row + min(max(key, least), most); }, score});
            });
        };
        if (tiled_) return tiled_->attend(own_row, walk_pages);
        if (dotted_) return dotted_->attend(own_row, walk_pages);
        if (runs_) return runs_->attend(own_row, walk_pages);
        flash_->attend(own_row, [&](const FlashBand::Meet& meet) {
            walk([&](Index page_row, U32 page_key, const auto& score) {
                const auto load = [&](const Matrix& cache, U32 key, U32 column) {
                    const Bool seen = page_key + key >= first_key && page_key + key < end_key;
                    return cache.load_or_zeros(seen, page_row + key, column);
                };
                meet({[&](U32 key, U32 column) { return load(keys_, key, column); },
                      [&](U32 key, U32 column) { return load(values_, key, column); }, score,
                      min(end_key - page_key, page_tokens)});
            });
        });
    }

    F32 score_for(const Band& band, const FlashRow& row, U32 key, F32 product) const {
        F32 score = product * op_.scale;
        if (op_.soft_cap != 0) score = tanh(score / op_.soft_cap) * op_.soft_cap;
        Bool visible = I32(key) < end_visible(band, row);
        if (op_.window) visible = visible && I32(key) >= first_visible(row);
        if (bias_) {
            const TensorType& type = job_.input(Attention::bias);
            const Index bias_row = Index(row.token) * type.size(1) + row.head % type.size(1);
            const F32 bias = (*bias_)[bias_row * type.width() + min(key, band.length - 1)];
            score = slopes_ ? fma((*slopes_)[row.head], bias, score) : score + bias;
            visible = visible && bias != minus_infinity;
        } else if (slopes_) {
            score = fma(-(*slopes_)[row.head], abs(F32(I32(row.position - key))), score);
        }
        return choose(visible, score, minus_infinity);
    }

    const Attention& op_;
    const Job& job_;
    const PagedSizes& sizes_;
    Launch launch_;
    std::optional<FlashBand> flash_;
    std::optional<TiledBand> tiled_;
    std::optional<DottedBand> dotted_;
    std::optional<RunBand> runs_;
    Matrix keys_, values_;
    Input<U32> sequences_, page_table_;
    std::optional<Input<F32>> bias_, slopes_;
};

}  // namespace

int64_t scratch_bytes(const Attention& /*op*/, const Job& job) { return sizes_for(job).scratch_bytes(job); }

Launches build(const Attention& op, const Job& job) {
    const PagedSizes sizes = sizes_for(job);
    GpuTraits gpu = job.gpu;
    if (sizes.method == Method::row_dots) gpu.subgroup_size = gpu.row_dot_lanes;
    Launches launches = {BandKernel(op, {job.node, job.bounds, gpu}, sizes).record()};
    if (sizes.merges(job)) launches.push_back(merge_splits(job, Attention::sinks, sizes.splits > 1));
    return launches;
}

}  // namespace skiff::portable
