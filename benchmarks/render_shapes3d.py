"""Render a stand-in for 3DShapes: the same six factors, in the official file format.

    python benchmarks/render_shapes3d.py DATA_DIR [--count 60000]

writes DATA_DIR/shapes3d/3dshapes.h5. These are not DeepMind's images. The file is marked, and
unskew calls its results "shapes3d (rendered)".
"""

import argparse
import colorsys
from functools import cache
from pathlib import Path

import h5py
import numpy as np

HUES = np.arange(10) / 10
SCALES = np.linspace(0.75, 1.25, 8)
SHAPES = ("cube", "cylinder", "sphere", "capsule")
ORIENTATIONS = np.linspace(-30, 30, 15)
FACTORS = (HUES, HUES, HUES, SCALES, np.arange(len(SHAPES)), ORIENTATIONS)
SIZES = tuple(map(len, FACTORS))
TOTAL = int(np.prod(SIZES))

SIDE, SAMPLES = 64, 2  # pixels, and rays along a pixel's side
FLOOR, WALL, OBJECT, SKY = range(4)
SKY_COLOUR = (0.6, 0.87, 0.98)
ROOM, WALL_HEIGHT = 8.0, 3.4  # y is up, and the object stands at the origin
LIGHT = np.array([-0.35, 0.75, 0.56])
AMBIENT = 0.35


def slab(origins, rays, axis, low, high):
    """Where rays enter and leave the space between two parallel planes."""
    ends = (np.array([[low], [high]]) - origins[:, axis]) / (rays[:, axis] + 1e-12)
    return ends.min(axis=0), ends.max(axis=0)


def ball(origins, rays, height, radius, axes=(0, 1, 2)):
    """The same for a sphere or, over the axes x and z alone, an endless upright tube."""
    offsets, rays = (origins - (0, height, 0))[:, axes], rays[:, axes]
    a, b = (rays**2).sum(axis=1), (offsets * rays).sum(axis=1)
    square = b**2 - a * ((offsets**2).sum(axis=1) - radius**2)
    root = np.sqrt(square.clip(0))
    return np.where(square > 0, (-b - root) / a, np.inf), (-b + root) / a


def first_hit(*intervals):
    """The distance to the solid that all intervals share, or infinity."""
    enter, leave = np.max([i[0] for i in intervals], 0), np.min([i[1] for i in intervals], 0)
    return np.where((enter < leave) & (enter > 0), enter, np.inf)


def hit_object(origins, rays, shape, radius):
    if shape == "cube":
        sides = [slab(origins, rays, axis, -radius, radius) for axis in (0, 2)]
        return first_hit(*sides, slab(origins, rays, 1, 0, 2 * radius))
    if shape == "sphere":
        return first_hit(ball(origins, rays, radius, radius))
    tube = ball(origins, rays, 0, radius, axes=(0, 2))
    if shape == "cylinder":
        return first_hit(tube, slab(origins, rays, 1, 0, 2 * radius))
    ends = [first_hit(ball(origins, rays, height, radius)) for height in (radius, 3 * radius)]
    return np.min([*ends, first_hit(tube, slab(origins, rays, 1, radius, 3 * radius))], axis=0)


def object_normals(points, shape, radius):
    outward = points - (0, radius, 0)
    if shape == "cube":
        outward = outward * (np.abs(outward) > radius - 1e-6)
    elif shape == "cylinder":
        outward = np.where(outward[:, 1:2] > radius - 1e-6, (0, 1, 0), outward * (1, 0, 1))
    elif shape == "capsule":
        outward[:, 1] -= outward[:, 1].clip(0, 2 * radius)
    return outward / np.linalg.norm(outward, axis=1, keepdims=True)


def camera(degrees):
    """Rays from a camera that circles the object."""
    angle = np.radians(degrees)
    eye = np.array([6.5 * np.sin(angle), 2.4, 6.5 * np.cos(angle)])
    forward = (0, 1.65, 0) - eye
    forward /= np.linalg.norm(forward)
    right = np.array([np.cos(angle), 0, -np.sin(angle)])
    grid = np.linspace(-0.42, 0.42, SIDE * SAMPLES)
    across, down = (values.reshape(-1, 1) for values in np.meshgrid(grid, grid))
    rays = forward + across * right - down * np.cross(right, forward)
    return np.broadcast_to(eye, rays.shape), rays


@cache
def light_per_material(scale, shape, orientation):
    """How much of each material's colour each pixel shows. Hues then cost one product."""
    origins, rays = camera(ORIENTATIONS[orientation])
    shape, radius = SHAPES[shape], 0.78 * SCALES[scale]
    floor = np.where(rays[:, 1] < 0, -origins[:, 1] / (rays[:, 1] - 1e-12), np.inf)
    side, back = (slab(origins, rays, axis, -ROOM, ROOM)[1] for axis in (0, 2))
    distances = np.stack([floor, np.minimum(side, back), hit_object(origins, rays, shape, radius)])
    material = distances.argmin(axis=0)
    points = origins + distances.min(axis=0)[:, None] * rays
    material[(material == WALL) & (points[:, 1] > WALL_HEIGHT)] = SKY

    light = np.ones(len(rays))
    light[(material == WALL) & (side < back)] = 0.7
    on_floor, on_object = points[material == FLOOR], points[material == OBJECT]
    blocked = hit_object(on_floor, np.broadcast_to(LIGHT, on_floor.shape), shape, radius) < np.inf
    light[material == FLOOR] = np.where(blocked, AMBIENT, 0.95)
    facing = object_normals(on_object, shape, radius) @ LIGHT
    light[material == OBJECT] = (AMBIENT + 0.85 * facing.clip(0)).clip(max=1)

    weights = (np.eye(4)[material] * light[:, None]).reshape(SIDE, SAMPLES, SIDE, SAMPLES, 4)
    return weights.mean(axis=(1, 3)).reshape(-1, 4).astype(np.float32)


def render(floor, wall, hue, scale, shape, orientation):
    """One image, from the index of each factor's value."""
    colours = [*(colorsys.hsv_to_rgb(HUES[i], 1, 1) for i in (floor, wall, hue)), SKY_COLOUR]
    image = light_per_material(scale, shape, orientation) @ (255 * np.float32(colours))
    return image.round().astype(np.uint8).reshape(SIDE, SIDE, 3)


def write(path: Path, count: int, seed: int = 0) -> None:
    """Write a random `count` of the factor combinations, in the official order."""
    rows = np.sort(np.random.default_rng(seed).choice(TOTAL, count, replace=False))
    indices = np.unravel_index(rows, SIZES)
    combinations = np.transpose(indices).tolist()
    chunk = min(count, 256)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".partial")
    with h5py.File(unfinished, "w") as file:
        file.attrs["rendered"] = True
        file["labels"] = np.transpose([v[i] for v, i in zip(FACTORS, indices, strict=True)])
        images = file.create_dataset(
            "images", (count, SIDE, SIDE, 3), np.uint8, chunks=(chunk, SIDE, SIDE, 3), compression=1
        )
        for start in range(0, count, chunk):
            images[start : start + chunk] = [
                render(*c) for c in combinations[start : start + chunk]
            ]
    unfinished.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_dir", type=Path, help="the folder to pass to --data-dir later")
    parser.add_argument("--count", type=int, default=TOTAL, help="render only this many images")
    parser.add_argument("--seed", type=int, default=0, help="chooses those images")
    arguments = parser.parse_args()
    path = arguments.data_dir / "shapes3d" / "3dshapes.h5"
    if not 1 <= arguments.count <= TOTAL:
        parser.error(f"--count must be between 1 and {TOTAL}")
    if path.exists():
        parser.error(f"{path} exists, and may be the official file. Remove it first.")
    write(path, arguments.count, arguments.seed)
    print(f"Rendered {arguments.count:,} images to {path}")


if __name__ == "__main__":
    main()
