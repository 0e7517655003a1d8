// The pieces of fused attention's work, and the plan that leaves out dead tiles. A tile is 64
// queries by 64 keys, and it is dead if it adds exactly 0 to every result.
//
// Defines: GROUPS, the warpgroups that share a job; ORDER.
#pragma once
#include "common.cuh"

// The order in which a job's rows meet the other side's tiles: queries meet the keys from the
// FIRST or from the NEAREST, and keys meet the LATER queries.
enum Order { FIRST, NEAREST, LATER };

// What is known of a tile. attention_bounds.cu sets the first two, and attention_forward USED.
enum State : u8 {
    MAYBE = 1,  // it could not be shown to be dead
    EDGE = 2,   // the formula's mask may hide some of it
    USED = 4    // it was not dead in fact
};

struct Steps {
    int begin, end;
};

// Warpgroup g owns tile `first` + g of a head's rows, if there is one: `first` may be negative. The
// stream ends before tile `end`. The methods describe it with nothing left out.
struct alignas(16) Job {
    int batch, head, first, end;

    INLINE int length() const { return ORDER == LATER ? end - first : end; }
    INLINE int tile_at(int step) const {
        return ORDER == FIRST ? step : ORDER == NEAREST ? end - 1 - step : first + step;
    }
    // Those that bring the past of one of its own tiles.
    INLINE Steps steps_of(int tile) const {
        if (ORDER == FIRST) return {0, tile + 1};
        return {ORDER == NEAREST ? end - 1 - tile : tile - first, length()};
    }
};

// What attention_plan.cu writes for one launch of `count` jobs.
struct Plan {
    int* memory;
    int count, tiles;

    // How many jobs have been handed out, and which one goes out at each turn.
    INLINE int& turns() const { return memory[0]; }
    INLINE int& job_at(int turn) const { return memory[2 + turn]; }
    // A job's stream has the tiles that any of its warpgroups needs.
    INLINE int& length(int job) const { return memory[2 + count + job]; }
    // Each warpgroup takes it from its own first live tile to its last.
    INLINE Steps* steps(int job) const {
        return reinterpret_cast<Steps*>(memory + 2 + 2 * count + i64(job) * (2 * GROUPS + tiles));
    }
    // Each step's tile, above a bit for each warpgroup to which it is an EDGE.
    INLINE int* stream(int job) const { return reinterpret_cast<int*>(steps(job) + GROUPS); }
};
