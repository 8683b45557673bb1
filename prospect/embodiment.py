"""The robot: its camera, its dimensions and the size of its actions. The defaults are StreamVLN's."""

from pydantic import Field, PositiveFloat, PositiveInt

from prospect.settings import Settings


class Camera(Settings):
    """The robot's RGB camera."""

    width: PositiveInt = 640
    """Width of a camera frame, in pixels."""
    height: PositiveInt = 480
    """Height of a camera frame, in pixels."""
    hfov: float = Field(79.0, gt=0, lt=180)
    """Horizontal field of view of the camera, in degrees."""
    elevation: PositiveFloat = 1.25
    """Height of the camera above the floor, in metres."""


class Embodiment(Settings):
    """The robot's camera, dimensions and action sizes."""

    camera: Camera = Camera()
    step: PositiveFloat = 0.25
    """Distance in metres that one FORWARD action moves the robot."""
    turn: float = Field(15.0, gt=0, le=90)
    """Angle in degrees by which one LEFT or RIGHT action turns the robot."""
    height: PositiveFloat = 1.5
    """Height in metres of the cylinder that represents the robot in collisions."""
    radius: PositiveFloat = 0.1
    """Radius in metres of the cylinder that represents the robot in collisions."""
    sliding: bool = True
    """Whether the robot slides along an obstacle that it steps into. If false, it stops at the obstacle."""
