"""Several short examples in each row."""

import bisect

import numpy as np


def best_fit(lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The examples, row after row, and where each row ends among them. None is split."""
    rows, count = np.empty(len(lengths), np.int64), 0
    # The open rows by the room that they have left, and those amounts in order.
    by_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    # Shuffled, so that a sorted file doesn't give rows of one kind.
    for index in np.random.default_rng(0).permutation(len(lengths)):
        length = int(lengths[index])
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            row, room, count = count, width, count + 1
        else:
            room = rooms[place]
            row = by_room[room].pop()
            if not by_room[room]:
                del by_room[rooms.pop(place)]
        rows[index] = row
        if room > length:
            if room - length not in by_room:
                bisect.insort(rooms, room - length)
            by_room.setdefault(room - length, []).append(row)
    return np.argsort(rows, kind="stable"), np.bincount(rows).cumsum()
