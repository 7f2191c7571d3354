"""The metadata of the built-in data sets, and the holdout rule."""

from dataclasses import dataclass

type Shape = tuple[int, int, int]  # The height, width and channel count of an image.

MAX_SIDE = 1024
HOLDOUT_STRIDE = 10  # A missing test or validation split takes one in this many training images.


def count_held_out(image_count: int) -> int:
    return len(range(0, image_count, HOLDOUT_STRIDE))


def count_training_images(image_count: int, validation: bool, rounds_up: bool = False) -> int:
    """Digits and CIFAR round the size of their holdout down, as stored runs require."""
    held_out_count = count_held_out(image_count) if rounds_up else image_count // HOLDOUT_STRIDE
    return image_count - held_out_count if validation else image_count


@dataclass(frozen=True)
class DatasetInfo:
    name: str
    image_shape: Shape
    class_names: tuple[str, ...]
    sizes: dict[str, int]


_CIFAR_SIZES = {"train": 50_000, "test": 10_000}
_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
# The superclasses in label order, which is alphabetical, each with its five classes.
CIFAR100_SUPERCLASSES = (
    "beaver dolphin otter seal whale",
    "aquarium_fish flatfish ray shark trout",
    "orchid poppy rose sunflower tulip",
    "bottle bowl can cup plate",
    "apple mushroom orange pear sweet_pepper",
    "clock keyboard lamp telephone television",
    "bed chair couch table wardrobe",
    "bee beetle butterfly caterpillar cockroach",
    "bear leopard lion tiger wolf",
    "bridge castle house road skyscraper",
    "cloud forest mountain plain sea",
    "camel cattle chimpanzee elephant kangaroo",
    "fox porcupine possum raccoon skunk",
    "crab lobster snail spider worm",
    "baby boy girl man woman",
    "crocodile dinosaur lizard snake turtle",
    "hamster mouse rabbit shrew squirrel",
    "maple_tree oak_tree palm_tree pine_tree willow_tree",
    "bicycle bus motorcycle pickup_truck train",
    "lawn_mower rocket streetcar tank tractor",
)
_CIFAR100_CLASSES = sorted(" ".join(CIFAR100_SUPERCLASSES).split())

CATALOG = {
    info.name: info
    for info in (
        DatasetInfo("digits", (8, 8, 1), tuple("0123456789"), {"train": 1437, "test": 360}),
        DatasetInfo("cifar10", (32, 32, 3), tuple(_CIFAR10_CLASSES.split()), _CIFAR_SIZES),
        DatasetInfo("cifar100", (32, 32, 3), tuple(_CIFAR100_CLASSES), _CIFAR_SIZES),
    )
}

USER_DATA_NAMES = ("folder", "arrays")
# Of the other data sets, only ImageNet's sizes are known without reading it.
IMAGENET, IMAGENET_CLASSES = "imagenet2012", 1000
IMAGENET_SIZES = {"train": 1_281_167, "test": 50_000}
