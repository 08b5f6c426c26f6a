// Sorting the rows that may be among the first k.
#pragma once

#include "eval_text.cuh"

struct Candidate {
    i128 key;
    u64 row, is_null;

    INLINE bool precedes(const Candidate& other, u32 ranking) const {
        if (is_null != other.is_null) return other.is_null;
        u32 order = is_null ? EQUAL : ranking & OF_TEXT ? order_of_texts(key, other.key) : order_of(key, other.key);
        return order == EQUAL ? row < other.row : order == (ranking & GREATER_WINS ? GREATER : LESS);
    }
};

struct Candidates {
    Candidate* list;
    u64 capacity;
    const Candidate* threshold;
};

// The count goes on past the capacity, which tells the host that the list is not complete.
OUTLINE void offer(Candidates to, u32 ranking, Candidate candidate, u64* count) {
    if (to.threshold && to.threshold->precedes(candidate, ranking)) return;
    u64 place = atomicAdd(count, 1);
    if (place < to.capacity) to.list[place] = candidate;
}

struct MergeCandidates {
    const Candidate* from;
    Candidate* to;
    u64 len, run, kept, ranking;
    u64* rows;
};

KERNEL(merge_candidates, MergeCandidates) {
    u64 index = thread_index(), place = index & (a.run - 1), others = (index - place) ^ a.run;
    if (index >= a.len || place >= a.kept) return;
    Candidate own = a.from[index];
    u64 count = others < a.len ? min(a.len - others, min(a.run, a.kept)) : 0;
    place += first_above([&](u64 i) { return !a.from[others + i].precedes(own, a.ranking); }, count, 0);
    if (place >= a.kept) return;
    a.to[(index & ~(2 * a.run - 1)) + place] = own;
    if (a.rows) a.rows[place] = own.row;
}
