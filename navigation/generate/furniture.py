"""Furniture as boxes.

A piece stands against a wall. Each of its boxes is (left, right, bottom, top, back, front), in metres from
the piece's anchor, followed by a brightness factor. The anchor is the centre of its bottom back edge.
"""

FurnitureBox = tuple[float, float, float, float, float, float, float]
Colour = tuple[int, int, int]

COLOURS: dict[str, Colour] = {
    "red": (225, 35, 35),
    "green": (35, 190, 55),
    "blue": (40, 70, 235),
    "yellow": (240, 225, 40),
    "purple": (190, 45, 220),
    "cyan": (40, 220, 225),
    "orange": (250, 135, 20),
    "black": (25, 25, 28),
}
"""Landmark colours. Each is used at most once in a house."""

LANDMARKS: dict[str, list[FurnitureBox]] = {
    "wardrobe": [
        (-0.45, 0.45, 0.0, 2.0, 0.0, 0.42, 0.8),
        (-0.42, -0.01, 0.08, 1.94, 0.42, 0.45, 1.0),
        (0.01, 0.42, 0.08, 1.94, 0.42, 0.45, 1.0),
    ],
    "fridge": [
        (-0.38, 0.38, 0.0, 1.8, 0.0, 0.42, 0.8),
        (-0.37, 0.37, 0.05, 1.15, 0.42, 0.45, 1.0),
        (-0.37, 0.37, 1.19, 1.78, 0.42, 0.45, 1.0),
    ],
    "bookcase": [
        (-0.45, 0.45, 0.0, 1.9, 0.0, 0.3, 0.85),
        (-0.45, -0.4, 0.0, 1.9, 0.3, 0.45, 1.0),
        (0.4, 0.45, 0.0, 1.9, 0.3, 0.45, 1.0),
        *((-0.4, 0.4, shelf, shelf + 0.05, 0.3, 0.45, 1.0) for shelf in (0.2, 0.62, 1.03, 1.44, 1.85)),
    ],
    "dresser": [
        (-0.45, 0.45, 0.0, 1.65, 0.0, 0.42, 0.8),
        *((-0.42, 0.42, drawer, drawer + 0.36, 0.42, 0.45, 1.0) for drawer in (0.06, 0.45, 0.84, 1.23)),
    ],
}
"""Tall, brightly coloured pieces, which are the goals of episodes."""

CLUTTER: list[list[FurnitureBox]] = [
    [  # A table.
        (-0.45, 0.45, 0.66, 0.72, 0.0, 0.45, 1.0),
        (-0.42, -0.36, 0.0, 0.66, 0.03, 0.42, 0.8),
        (0.36, 0.42, 0.0, 0.66, 0.03, 0.42, 0.8),
    ],
    [  # A sofa.
        (-0.5, 0.5, 0.0, 0.42, 0.0, 0.45, 1.0),
        (-0.5, 0.5, 0.42, 0.8, 0.0, 0.14, 0.85),
    ],
]
"""Low wooden pieces, which are only obstacles."""
WOOD_COLOUR: Colour = (150, 125, 100)
MAX_FURNITURE_DEPTH = 0.45
"""Largest distance in metres that a piece extends from its wall."""
