// Runs a grid: blocks in a shuffled order, a few at a time, and their threads in random turns.
#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "runtime.h"

namespace {

const u32 WARP = 32, RESIDENT_BLOCKS = 3, LONGEST_TURN = 16;
const char POISON = 0xA5;

class Scheduler {
  public:
    Scheduler(const Program& program, Launch& launch)
        : program(program), launch(launch), random(launch.seed) {
        launch.shared_size = program.shared_size;
        launch.local_size = program.local_size;
    }

    State run() {
        std::vector<u32> order(launch.blocks);
        std::iota(order.begin(), order.end(), 0);
        std::shuffle(order.begin(), order.end(), random);
        for (u64 first = 0; first < order.size(); first += RESIDENT_BLOCKS) {
            start(&order[first], std::min<u64>(RESIDENT_BLOCKS, order.size() - first));
            State state = finish();
            if (state != EXITED) return state;
        }
        return EXITED;
    }

  private:
    const Program& program;
    Launch& launch;
    std::mt19937_64 random;
    std::vector<Thread> threads;
    std::vector<u32> ready, at_barrier, at_shuffle;  // the last two count by block and by warp
    std::vector<char> shared, local;
    static inline thread_local std::vector<u64> registers;  // kept: they are many to allocate

    void start(const u32* blocks, u64 count) {
        u64 total = count * launch.threads;
        threads.assign(total, Thread{});
        registers.resize(std::max(registers.size(), total * program.registers));
        shared.assign(count * program.shared_size, POISON);
        local.assign(total * program.local_size, POISON);
        at_barrier.assign(count, 0);
        at_shuffle.assign(total / WARP, 0);
        for (u32 id = 0; id < total; id++) {
            Thread& t = threads[id];
            t.index = id % launch.threads;
            t.block = blocks[id / launch.threads];
            t.registers = &registers[id * program.registers];
            t.shared = shared.data() + id / launch.threads * program.shared_size;
            t.local = local.data() + id * program.local_size;
            ready.push_back(id);
        }
    }

    // A barrier or a shuffle waits for every thread, so one that has exited is a deadlock.
    State finish() {
        u64 running = threads.size();
        while (!ready.empty()) {
            u64 draw = random(), place = (draw >> 32) * ready.size() >> 32;
            u32 id = ready[place];
            Thread& t = threads[id];
            t.turn = draw % LONGEST_TURN;
            t.state = program.step(&launch, &t);
            if (t.state == FAULT) return FAULT;
            if (t.state == READY) continue;
            ready[place] = ready.back();
            ready.pop_back();
            if (t.state == EXITED) running--;
            if (t.state == AT_BARRIER && !arrive(id, at_barrier, launch.threads)) return DEADLOCK;
            if (t.state == AT_SHUFFLE && !shuffle(id)) return BAD_SHUFFLE;
        }
        return running ? DEADLOCK : EXITED;
    }

    // The last of a group releases it. Returns false if its threads wait at different places.
    bool arrive(u32 id, std::vector<u32>& waiting, u32 size) {
        if (++waiting[id / size] < size) return true;
        waiting[id / size] = 0;
        for (u32 other = id - id % size; other < id - id % size + size; other++) {
            if (threads[other].resume != threads[id].resume) return false;
            ready.push_back(other);
        }
        return true;
    }

    bool shuffle(u32 id) {
        const auto& offer = threads[id].shuffle;
        if (offer.mask != ~0u || offer.clamp != WARP - 1 || offer.distance >= WARP) return false;
        if (at_shuffle[id / WARP] == WARP - 1)
            for (u32 lane = id - id % WARP; lane < id - id % WARP + WARP; lane++)
                threads[lane].received = threads[lane ^ threads[lane].shuffle.distance].shuffle.word;
        return arrive(id, at_shuffle, WARP);
    }
};

}  // namespace

extern "C" int run(const Program* program, Launch* launch) {
    return Scheduler(*program, *launch).run();
}
