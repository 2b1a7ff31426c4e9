"""The eight mazes, each built from its number, as maps in Doom's text format."""

import itertools
import random
import struct

CELL = 128
APPLES = 6

Cell = tuple[int, int]

_WALLS = ("STARTAN2", "BRICK7", "MARBLE1", "WOOD1", "COMPBLUE", "GSTONE1", "SP_HOT1", "TEKGREN2")
_FLOORS = ("FLOOR4_8", "FLAT5_4", "FLOOR7_1", "FLAT1", "FLAT14", "GRASS1", "FLAT5_1", "FLOOR0_1")
_PLAYER, _APPLE, _GOAL = 1, 2015, 2018  # Doom's start, armour bonus and armour.


def layout(number: int) -> list[Cell]:
    """Return the open cells of a maze of 3 x 3 or 4 x 4 rooms, carved depth first from (0, 0)."""
    dice, rooms = random.Random(number), range(0, 2 * (3 + number // 4), 2)
    opened, path = [(0, 0)], [(0, 0)]
    while path:
        x, y = path[-1]
        around = [(x + 2, y), (x - 2, y), (x, y + 2), (x, y - 2)]
        new = [(a, b) for a, b in around if a in rooms and b in rooms and (a, b) not in opened]
        if new:
            a, b = new[int(dice.random() * len(new))]
            opened += [((x + a) // 2, (y + b) // 2), (a, b)]
            path.append((a, b))
        else:
            path.pop()
    return opened


def wad(number: int) -> bytes:
    """Return a game file. Apples lie along the way, and the goal in the room carved last."""
    cells = layout(number)
    blocks = ['namespace = "zdoom";']
    walls = [
        (start, end)
        for x, y in cells
        for (start, end), neighbour in zip(
            # Clockwise, so that each wall faces into its cell.
            itertools.pairwise([(x, y), (x, y + 1), (x + 1, y + 1), (x + 1, y), (x, y)]),
            [(x - 1, y), (x, y + 1), (x + 1, y), (x, y - 1)],
            strict=True,
        )
        if neighbour not in cells
    ]
    corners = sorted({corner for wall in walls for corner in wall})
    blocks += [f"vertex {{ x = {x * CELL}.0; y = {y * CELL}.0; }}" for x, y in corners]
    for side, (start, end) in enumerate(walls):
        ends = f"v1 = {corners.index(start)}; v2 = {corners.index(end)};"
        blocks.append(f"linedef {{ {ends} sidefront = {side}; blocking = true; }}")
        blocks.append(f'sidedef {{ sector = 0; texturemiddle = "{_WALLS[number]}"; }}')
    flats = f'texturefloor = "{_FLOORS[number]}"; textureceiling = "CEIL3_5";'
    blocks.append(f"sector {{ {flats} heightceiling = 128; lightlevel = 210; }}")
    apples = [cells[len(cells) * n // (APPLES + 1)] for n in range(1, APPLES + 1)]
    for kind, (x, y) in [(_PLAYER, cells[0]), (_GOAL, cells[-1]), *((_APPLE, a) for a in apples)]:
        place = f"x = {(x + 0.5) * CELL}; y = {(y + 0.5) * CELL}; type = {kind};"
        blocks.append(f"thing {{ {place} single = true; skill3 = true; }}")
    text = "\n".join(blocks).encode()
    lumps = [(12, 0, b"MAP01"), (12, len(text), b"TEXTMAP"), (12, 0, b"ENDMAP")]
    directory = b"".join(struct.pack("<ii8s", *lump) for lump in lumps)
    return struct.pack("<4sii", b"PWAD", len(lumps), 12 + len(text)) + text + directory
