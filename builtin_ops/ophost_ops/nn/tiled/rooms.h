/* Scratch space for tasks, which is too large for a stack and too costly to allocate each time. */
#include <sched.h>
#include <stdatomic.h>

enum { MOST_ROOMS = 256 };

typedef struct {
    float *memory;
    int64_t count, size;
    atomic_bool is_taken[MOST_ROOMS];
} Rooms;

/* A thread goes back to the room that is in its cache. It waits only if the pool has just grown. */
static _Thread_local int last_room;

static float *enter_room(Rooms *rooms) {
    for (int room = last_room % rooms->count;; room = (room + 1) % rooms->count) {
        if (!atomic_exchange(&rooms->is_taken[room], true))
            return rooms->memory + (last_room = room) * rooms->size;
        if (room == rooms->count - 1) sched_yield();
    }
}

static void leave_room(Rooms *rooms) { atomic_store(&rooms->is_taken[last_room], false); }
