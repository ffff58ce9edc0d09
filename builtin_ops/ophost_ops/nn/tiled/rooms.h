/* Scratch space for tasks, which is too large for a stack and too costly to allocate each time. */
#include <sched.h>
#include <stdatomic.h>

/* The start of a room, on a cache line of its own. */
typedef struct {
    atomic_bool is_taken;
    int64_t holds; /* for tasks to say what they left in it; 0 at first */
    _Alignas(64) float memory[];
} Room;

typedef struct {
    float *start;
    int64_t count, size;
} Rooms;

static Rooms empty_rooms(float *start, int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i++) memset(start + i * size, 0, sizeof(Room));
    return (Rooms){start, count, size};
}

/* A thread goes back to the room that is in its cache. It waits only if the pool has just grown. */
static _Thread_local int last_room;

static Room *enter_room(const Rooms *rooms) {
    for (int index = last_room % rooms->count;; index = (index + 1) % rooms->count) {
        Room *room = (Room *)(rooms->start + index * rooms->size);
        if (!atomic_exchange(&room->is_taken, true)) return last_room = index, room;
        if (index == rooms->count - 1) sched_yield();
    }
}

static void leave_room(Room *room) {
    atomic_store_explicit(&room->is_taken, false, memory_order_release);
}
