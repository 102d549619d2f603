// RoPE, the append to the KV cache, and causal attention over its pages. Reference: gpu/cpu/attention.py.
//
//   qkv    float [rows][heads + 2 * kv_heads][SIZE]
//   pool   [pages][kv_heads] records. A plain one is [keys, values][PAGE_TOKENS][SIZE], in halves or floats.
//   out    float [rows][heads][SIZE]
//
// Work:   a task has a few neighbouring tokens of one request, and some query heads of one KV head. It reads each
//         page in the window once, with the online softmax of Milakov and Gimelshein (2018). A query's sums go
//         page by page in the same order whatever else is in the task, so its bits depend on no batch.
#pragma once

#include "kv_packed.h"
#include "threads.h"

struct Row {
    int32_t slot, position;
};

// One query's softmax over the pages so far.
template <int SIZE>
struct Query {
    float q[SIZE], mixed[SIZE];
    float weights[PAGE_TOKENS];  // of the present page
    Floats totals;
    float top;

    // Of tokens [from, to). The others may hold anything.
    template <class T>
    void weigh(const T* keys, int from, int to) {
        const int first = from / LANES * LANES;
        Floats tops = splat(top);
        for (int token = first; token < to; token += LANES) {
            Ints tokens = lane_numbers() + token;
            Floats scores = (tokens >= from) & (tokens < to) ? dots<LANES>(keys + token * SIZE) : splat(-INFINITY);
            put(weights + token, scores);
            tops = max(tops, scores);
        }
        if (float higher = max_of(tops); higher > top) {
            Floats decay = exp(splat(top - higher));
            for (int at = 0; at < SIZE; at += LANES) put(mixed + at, floats(mixed + at) * decay);
            totals *= decay;
            top = higher;
        }
        for (int token = first; token < to; token += LANES) {
            put(weights + token, exp(floats(weights + token) - top));
            totals += floats(weights + token);
        }
    }

    template <class T>
    void mix(const T* values, int from, int to) {
        constexpr int VECTORS = SIZE / LANES < 8 ? SIZE / LANES : 8;
        for (int at = 0; at < SIZE; at += VECTORS * LANES) {
            Floats sums[VECTORS];
            UNROLL for (int each = 0; each < VECTORS; each++) sums[each] = floats(mixed + at + each * LANES);
            for (int token = from; token < to; token++)
                UNROLL for (int each = 0; each < VECTORS; each++)
                    sums[each] = fma(splat(weights[token]), floats(values + token * SIZE + at + each * LANES), sums[each]);
            UNROLL for (int each = 0; each < VECTORS; each++) put(mixed + at + each * LANES, sums[each]);
        }
    }

    // The products with COUNT keys, each spread over LANES / COUNT neighbouring lanes.
    template <int COUNT, class T>
    INLINE Floats dots(const T* keys) const {
        if constexpr (COUNT > 1) return pair_sums(dots<COUNT / 2>(keys), dots<COUNT / 2>(keys + COUNT / 2 * SIZE));
        Floats sums = {};
        UNROLL for (int at = 0; at < SIZE; at += LANES) sums = fma(floats(q + at), floats(keys + at), sums);
        return sums;
    }
};

struct Attend {
    int64_t heads, kv_heads, head_size, window;  // a window of 0 is none
    const int32_t* row_count;
    const Row* rows;
    const int32_t* pages;  // [slots][slot_pages]
    int64_t slot_pages;
    const float *qkv, *rope;
    uint8_t* pool;
    int64_t record_bytes, bits;  // 32 or 16 for plain pages
    const float* scales;         // these three are for packed ones
    const Half* centres;
    int64_t centre_rows;
    float* out;

    static constexpr int QUERIES = 32;  // the most in a task

    void run(Threads& threads) const {
        if (head_size == 64) attend<64>(threads);
        else if (head_size == 128) attend<128>(threads);
        else attend<256>(threads);
    }

    template <int SIZE>
    void attend(Threads& threads) const {
        const int64_t count = *row_count, group = heads / kv_heads;
        threads.each(count, [&](int64_t row) { append<SIZE>(row); });

        // A KV head's query heads go together, unless that leaves too few tasks to share out.
        int64_t together = min<int64_t>(group, QUERIES);
        while (group % together || (together > 1 && count * heads / together < 4 * threads.count())) together--;
        const int64_t tokens = QUERIES / together;
        auto begins_task = [&](int64_t row) {
            return !row || rows[row].slot != rows[row - 1].slot || rows[row].position % tokens == 0;
        };
        threads.each(heads / together * count, [&](int64_t task) {
            int64_t row = task % count, stop = row + 1;
            if (!begins_task(row)) return;
            while (stop < count && !begins_task(stop)) stop++;
            attend_task<SIZE>(row, stop - row, task / count * together, together);
        });
    }

    template <int SIZE>
    PackedHead<SIZE> packed(int64_t kv_head) const {
        if (bits >= 16) return {};
        return {int(bits), scales + kv_head * 4 * SIZE, centres + kv_head * centre_rows * SIZE};
    }

    uint8_t* record(int64_t slot, int64_t position, int64_t kv_head) const {
        return pool + (pages[slot * slot_pages + position / PAGE_TOKENS] * kv_heads + kv_head) * record_bytes;
    }

    template <int SIZE>
    const float* head_of(int64_t row, int64_t head) const { return qkv + (row * (heads + 2 * kv_heads) + head) * SIZE; }

    template <int SIZE>
    void rotate(int64_t row, int64_t head, float* __restrict turned) const {
        const float *x = head_of<SIZE>(row, head), *turns = rope + int64_t(rows[row].position) * SIZE;
        for (int at = 0; at < SIZE / 2; at++) {
            turned[at] = x[at] * turns[2 * at] - x[at + SIZE / 2] * turns[2 * at + 1];
            turned[at + SIZE / 2] = x[at + SIZE / 2] * turns[2 * at] + x[at] * turns[2 * at + 1];
        }
    }

    template <int SIZE>
    void append(int64_t row) const {
        const auto [slot, position] = rows[row];
        for (int64_t head = 0; head < kv_heads; head++) {
            float x[2][SIZE];
            rotate<SIZE>(row, heads + head, x[KEY]);
            memcpy(x[VALUE], head_of<SIZE>(row, heads + kv_heads + head), sizeof x[VALUE]);
            uint8_t* own = record(slot, position, head);
            for (int role = KEY; role <= VALUE; role++) {
                const int first = (role * PAGE_TOKENS + position % PAGE_TOKENS) * SIZE;
                if (bits < 16) packed<SIZE>(head).pack(x[role], Role(role), position, own);
                else for (int at = 0; at < SIZE; at += LANES)
                    bits == 16 ? put((Half*)own + first + at, floats(x[role] + at)) : put((float*)own + first + at, floats(x[role] + at));
            }
        }
    }

    template <int SIZE>
    void attend_task(int64_t row, int tokens, int64_t first_head, int together) const {
        const int64_t kv_head = first_head / (heads / kv_heads), slot = rows[row].slot, start = rows[row].position;
        const PackedHead<SIZE> format = packed<SIZE>(kv_head);
        const int count = tokens * together;
        auto oldest_seen_by = [&](int64_t position) { return window ? max<int64_t>(position + 1 - window, 0) : 0; };

        Query<SIZE> queries[QUERIES];
        for (int index = 0; index < count; index++) {
            Query<SIZE>& query = queries[index];
            rotate<SIZE>(row + index / together, first_head + index % together, query.q);
            if (bits < 16) format.to_cache_basis(query.q, QUERY);
            for (int at = 0; at < SIZE; at++) query.q[at] *= 1 / sqrtf(SIZE), query.mixed[at] = 0;
            query.totals = Floats{}, query.top = -3e38f;
        }

        alignas(64) float expanded[PAGE_TOKENS][SIZE];
        for (int64_t first = oldest_seen_by(start) / PAGE_TOKENS * PAGE_TOKENS; first < start + tokens; first += PAGE_TOKENS) {
            const uint8_t* page = record(slot, first, kv_head);
            auto within = [&](int64_t position) { return int(min<int64_t>(max<int64_t>(position - first, 0), PAGE_TOKENS)); };
            const int from = within(oldest_seen_by(start)), to = within(start + tokens);
            for (int role = KEY; role <= VALUE; role++) {
                auto for_queries = [&](auto* held) {
                    for (int index = 0; index < count; index++) {
                        int64_t position = start + index / together;
                        int from = within(oldest_seen_by(position)), to = within(position + 1);
                        if (from < to) role == KEY ? queries[index].weigh(held, from, to) : queries[index].mix(held, from, to);
                    }
                };
                const Half* halves = (const Half*)page + role * PAGE_TOKENS * SIZE;
                if (bits == 32) for_queries((const float*)page + role * PAGE_TOKENS * SIZE);
                else if (bits == 16 && count <= 2) for_queries(halves);
                else {  // once for all the queries
                    if (bits == 4) format.template unpack<4>(page, Role(role), first, from, to, expanded);
                    else if (bits == 8) format.template unpack<8>(page, Role(role), first, from, to, expanded);
                    else for (int at = from * SIZE; at < to * SIZE; at += LANES) put((float*)expanded + at, floats(halves + at));
                    for_queries((const float*)expanded);
                }
            }
        }

        for (int index = 0; index < count; index++) {
            float* own = out + ((row + index / together) * heads + first_head + index % together) * SIZE;
            const float total = sum_of(queries[index].totals);
            for (int at = 0; at < SIZE; at++) own[at] = queries[index].mixed[at] / total;
            if (bits < 16) format.from_cache_basis(own);
        }
    }
};
